"""A frozen backbone's features, cached by the image's content."""
