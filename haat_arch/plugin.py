"""Make BasicSR importable on today's libraries, and register HAAT whenever it is imported."""

import importlib
import importlib.util
import sys
from types import ModuleType

from wrapt import register_post_import_hook

from .errors import UserError


def install() -> None:
    """Set up the import hooks. Each runs at once if its module is already imported."""
    register_post_import_hook(_alias_functional_tensor, "torchvision.transforms")
    register_post_import_hook(_alias_filters, "scipy.ndimage")
    register_post_import_hook(_register, "basicsr")


def has_basicsr() -> bool:
    return importlib.util.find_spec("basicsr") is not None


def require_basicsr() -> None:
    """Import BasicSR, or say how to get it."""
    if not has_basicsr():
        raise UserError("this command needs BasicSR. Run: haat install-basicsr")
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
