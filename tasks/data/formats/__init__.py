"""One reader for each dataset format. All of them lead to the same manifest entries.

`fetch.py` downloads and unpacks a dataset, and `discovery.py` finds where its labels are: in class
folders, in parquet files, or in label files, whose readers `label_files.py` lists.
"""
