"""The steps of pixkiln's flows, for flows of your own.

`__init__.pyi` lists the public names, and each is imported on first use. Several steps call their
parameters `given`. That is a released argument name, so it stays.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
