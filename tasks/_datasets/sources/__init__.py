"""One reader for each dataset format. All of them return the same manifest entries.

`formats.py` lists the readers. `fetch.py` downloads and unpacks a dataset, and picks its format.
"""
