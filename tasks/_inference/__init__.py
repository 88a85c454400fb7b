"""Running a model over many images: evaluation and batch prediction."""
