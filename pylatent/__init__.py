"""Turn image collections into latents: fast, resumable, every input exactly once.

__init__.pyi lists the names. Each is imported when it is first used, since torch takes seconds and
reading a store or printing help needs none of it.
"""

import pkgutil

import lazy_loader

# Python started in a checkout imports this source, and must still find the installed extension.
__path__ = pkgutil.extend_path(__path__, __name__)

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# Without the submodules, or `import *` would hide the standard library's `io`.
_submodules = {module.name for module in pkgutil.iter_modules(__path__)}
__all__ = [name for name in _names if name not in {*_submodules, "__version__"}]
