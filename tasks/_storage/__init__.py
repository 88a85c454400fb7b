"""Local paths, archives, downloads and s3://, as one kind of file list."""
