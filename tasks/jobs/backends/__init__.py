"""One launcher for each kind of target."""
