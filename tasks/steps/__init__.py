"""The public tasks. Each is a step of a flow, and leaves the work to the folders below."""
