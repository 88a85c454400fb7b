"""One reader for each dataset format. All of them yield the same manifest entries."""
