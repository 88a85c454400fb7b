"""The `pixkiln` command.

`app.py` imports every command, and `--help` must be quick. So a command imports the modules that
do its work only when it runs. That also lets it set the servers' addresses in the environment
before Prefect is imported, which is when Prefect reads them.
"""
