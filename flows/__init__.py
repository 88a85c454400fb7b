"""pixkiln's Prefect flows, and the records that they return.

`__init__.pyi` lists the public names. Each is imported on first use, so a run builds only its own.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
