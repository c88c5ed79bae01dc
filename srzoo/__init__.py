"""Super-resolution of MR images in JAX and Flax.

`__init__.pyi` lists the public names. Each is imported on first use, because importing Flax takes
over a second.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
