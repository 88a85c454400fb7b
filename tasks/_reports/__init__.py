"""Records in; Markdown, HTML and figures out."""
