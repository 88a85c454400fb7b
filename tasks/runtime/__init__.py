"""This machine: the home folder, CPU cores, text files and progress bars."""
