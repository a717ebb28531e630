"""Make BasicSR importable on today's libraries, and register HAAT whenever it is imported."""

import importlib
import importlib.util
import sys
from types import ModuleType

from wrapt import register_post_import_hook

from .errors import UserError

NO_BASICSR = """\
this command needs BasicSR, which is not installed. Run: pip install basicsr
On Python 3.13 and later it cannot be built. Either use Python 3.10 to 3.12, or build it there:
    python3.12 -m pip wheel --no-deps basicsr==1.4.2
    pip install basicsr-1.4.2-py3-none-any.whl"""


def install() -> None:
    """Set up the import hooks. Each runs at once if its module is already imported."""
    register_post_import_hook(_alias_functional_tensor, "torchvision.transforms")
    register_post_import_hook(_alias_filters, "scipy.ndimage")
    register_post_import_hook(_register, "basicsr")


def require_basicsr() -> None:
    """Import BasicSR, or say how to get it."""
    if importlib.util.find_spec("basicsr") is None:
        raise UserError(NO_BASICSR)
    importlib.import_module("basicsr")


def _alias_functional_tensor(transforms: ModuleType) -> None:
    """BasicSR takes `rgb_to_grayscale` from a module that torchvision 0.17 removed."""
    sys.modules.setdefault(f"{transforms.__name__}.functional_tensor", transforms.functional)


def _alias_filters(ndimage: ModuleType) -> None:
    """BasicSR takes `convolve` from a module that SciPy 2 removes."""
    if not hasattr(ndimage, "filters"):
        sys.modules.setdefault(f"{ndimage.__name__}.filters", ndimage)


def _register(_: ModuleType) -> None:
    importlib.import_module(".haat_arch", __package__).register()
