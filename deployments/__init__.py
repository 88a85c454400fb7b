"""How pixkiln is started: deployments, the local stack and the command line."""
