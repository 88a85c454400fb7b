"""`pixkiln doctor`: checks of the servers, the storage and a target's nodes."""
