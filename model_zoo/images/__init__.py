"""From an image file or an array to the pixels that a network sees."""
