"""Running a model on labelled images: calibration, scores, the promotion gate, and export."""
