"""One interface to local and S3 files, and archives and downloads on top of it."""
