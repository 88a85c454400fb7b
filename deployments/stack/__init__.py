"""The local stack: a Prefect server, an MLflow server and two workers on one machine.

Each of the four is called a service. A server is local if pixkiln runs it, and external if the
user names it in the environment.
"""
