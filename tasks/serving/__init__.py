"""`pixkiln serve`. A request passes through these, from the top:

1. `app` has the routes, and checks who is asking. `bodies` finds the images in a request.
2. `service` decodes and scores them, and `batching` groups the images of all clients for that.
3. `versions` loads a model. `following` replaces it when its alias moves in the registry.
"""
