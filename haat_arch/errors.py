"""Errors that the user can mend. The commands print these without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class UserError(ValueError):
    """A bad file, option or argument. The message names it."""


class Stopped(BaseException):
    """A signal ended the work early, and cleanly."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def closest(word: object, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known word that `word` is probably a misspelling of."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def hint(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    match = closest(word, known, cutoff=0.6)
    return f"; did you mean '{match}'?" if match else ""


def first_line(error: object) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_extra(*modules: str) -> None:
    """Stop with the install line unless the modules of an optional feature are there."""
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise UserError(f"{missing[0]} is not installed. Run: pip install {' '.join(modules)}")


def is_out_of_memory(error: BaseException) -> bool:
    """A GPU has an error class for it. On a CPU, PyTorch and its libraries only say so."""
    signs = ("memoryerror", "out of memory", "allocate memory", "bad_alloc", "could not create a")
    return any(sign in repr(error).lower() for sign in signs)
