"""Networks by name: `network_g`, BasicSR's registry, and the files that `--import` adds to it."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import UserError, first_line, hint
from ..haat_arch import HAAT
from ..option_file import read_options
from ..plugin import has_basicsr, require_basicsr
from .files import PathLike


@dataclass(frozen=True)
class Blueprint:
    """What it takes to build a network."""

    name: str
    arguments: dict[str, Any]
    scale: int | None = None
    registered: bool = True  # False: this package's HAAT, whatever the registry has by that name

    @classmethod
    def from_options(cls, options: dict[str, Any], scale: int | None) -> Blueprint:
        arguments = {key: value for key, value in options.items() if key != "type"}
        return cls(str(options["type"]), arguments, scale)

    @classmethod
    def from_recipe(cls, path: PathLike) -> Blueprint:
        recipe = read_options(Path(path), [])
        network, scale = recipe.get("network_g"), recipe.get("scale")
        if not isinstance(network, dict) or "type" not in network:
            raise UserError(f"{path}: network_g:type is missing")
        if not (scale is None or (type(scale) is int and scale > 0)):
            raise UserError(f"{path}: scale must be a positive whole number, got {scale!r}")
        return cls.from_options(network, scale)

    @classmethod
    def from_record(cls, record: Any, source: PathLike) -> Blueprint | None:
        if not (isinstance(record, dict) and "network_g" in record):  # others use the key too
            return None
        if not (isinstance(record["network_g"], dict) and "type" in record["network_g"]):
            raise UserError(f"{source}: its record of the network is damaged")
        return cls.from_options(record["network_g"], record.get("scale"))

    def record(self) -> dict[str, Any]:
        return {"network_g": {"type": self.name, **self.arguments}, "scale": self.scale}

    @property
    def maker(self) -> Callable[..., nn.Module]:
        """The class, or the function, that is registered under the name."""
        if not self.registered or (self.name == "HAAT" and not has_basicsr()):
            return HAAT
        return find_network(self.name)

    @property
    def is_stock(self) -> bool:
        return self.maker is HAAT

    def complete_arguments(self) -> dict[str, Any]:
        """The arguments, with the recipe's scale where the network takes one and has none."""
        arguments = dict(self.arguments)
        for key in "upscale", "scale":
            if self.scale and arguments.get(key, self.scale) != self.scale:
                raise UserError(f"network_g:{key} is {arguments[key]}, scale {self.scale}")
        takes_one = "upscale" in parameters_of(self.maker)
        if self.scale and takes_one and not {"upscale", "scale"} & arguments.keys():
            arguments["upscale"] = self.scale
        return arguments

    def build(self, source: PathLike) -> nn.Module:
        try:
            return self.maker(**self.complete_arguments())
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"{source}: {first_line(error)}") from error


def find_network(name: str) -> Callable[..., nn.Module]:
    require_basicsr()
    from basicsr.utils.registry import ARCH_REGISTRY

    entries = dict(iter(ARCH_REGISTRY))
    if found := entries.get(name) or entries.get(f"{name}_basicsr"):
        return found
    advice = "pass the file that defines it with --import"
    raise UserError(f"the network '{name}' is not registered: {advice}{hint(name, entries)}")


def parameters_of(maker: Callable) -> dict[str, inspect.Parameter]:
    """What a class or function takes. A class's `**kwargs` stands for what its base takes."""
    makers = [base for base in getattr(maker, "__mro__", ()) if "__init__" in vars(base)]
    makers = [base for base in makers if base not in (nn.Module, object)]
    parameters: dict[str, inspect.Parameter] = {}
    for each in makers or [maker]:
        own = inspect.signature(each).parameters
        named = {name: p for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
        parameters = {**own, **named}
        if not any(p.kind is p.VAR_KEYWORD for p in own.values()):
            break
    return parameters


def import_networks(names: Sequence[str]) -> None:
    """Run the user's files or modules, which register their networks, models or data sets."""
    for name in names:
        require_basicsr()  # first, as a copy of haat_arch.py registers with the hosts it finds
        path = Path(name).expanduser()
        if path.suffix == ".py" and not path.is_file():
            raise UserError(f"--import {name}: no such file")
        try:
            if path.suffix == ".py":
                _import_file(path.resolve())
            else:
                sys.path.append(str(Path.cwd()))
                importlib.import_module(name)
        except Exception as error:  # the user's code can raise anything
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
            where = f", line {lines[-1]}" if lines else ""
            raise UserError(f"--import {name}{where}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    """Import a file under its own name, or another if that is taken, as `haat_arch` is."""
    sys.path.append(str(path.parent))  # for the files beside it, and for spawned workers
    name = path.stem.replace(".", "_")
    while (taken := importlib.util.find_spec(name)) and taken.origin != str(path):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
