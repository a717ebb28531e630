"""What an option's value may be, in words and as a test."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import UserError


class Rule(NamedTuple):
    words: str
    holds: Callable[[Any], bool]
    is_integer: bool = False  # 5e5 stands for 500000

    def checked(self, value: Any, where: str) -> Any:
        if self.is_integer and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not self.holds(value):
            raise UserError(f"{where} must be {self.words}, got {value!r}")
        return value


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def integer(least: int, most: float = 1e9) -> Rule:
    words = f"a whole number from {least} to {most:,.0f}"
    return Rule(words, lambda v: type(v) is int and least <= v <= most, is_integer=True)


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(choices), lambda v: v in choices)


ANY = Rule("anything", lambda v: True)
TEXT = Rule("text", lambda v: isinstance(v, str) and bool(v))
FLAG = Rule("true or false", lambda v: isinstance(v, bool))
AUTO = Rule("true, false or auto", lambda v: isinstance(v, bool) or v == "auto")
MAP = Rule("a section of 'key: value' lines", lambda v: isinstance(v, dict))
NUMBER = Rule("a number", is_number)
POSITIVE = Rule("a positive number", lambda v: is_number(v) and v > 0)
FRACTION = Rule("in [0, 1)", lambda v: is_number(v) and 0 <= v < 1)
SHARE = Rule("in [0, 1]", lambda v: is_number(v) and 0 <= v <= 1)
FLAG_OR_MAP = Rule("true, false or a section", lambda v: isinstance(v, bool | dict))
NUMBERS = Rule("a list of numbers", lambda v: isinstance(v, list) and all(map(is_number, v)))
STEPS = Rule(
    "a list of whole numbers", lambda v: NUMBERS.holds(v) and all(n == int(n) >= 0 for n in v)
)
COUNT, NATURAL = integer(1), integer(0)
GPUS = Rule("auto or a count", lambda v: v == "auto" or NATURAL.holds(v))
TEMPLATE = Rule("quoted text with {} in it", lambda v: TEXT.holds(v) and "{}" in v)
