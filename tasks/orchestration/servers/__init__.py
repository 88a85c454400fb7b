"""The servers on this machine, as far as a flow that is called from Python needs them.

`deployments/stack` builds the stack from these. Only `defaults.py` imports Prefect at its top,
because a command sets Prefect's environment before that import.
"""
