"""An option file, checked once and then frozen."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.blueprint import Blueprint
from ..errors import UserError
from ..option_file import Options, read_options
from .family import use_our_classes
from .schema import Checker
from .sections import Data, Distribution, General, Logging, Paths, Tiles, Train, Validation, filled

PATH_KEYS = ("dataroot_", "meta_info", "pretrain_network_", "resume_state")


@dataclass(frozen=True)
class Recipe:
    general: General
    path: Paths
    train: Train
    val: Validation
    logger: Logging
    dist_params: Distribution
    tile: Tiles
    datasets: Mapping[str, Data]
    networks: Mapping[str, Blueprint]  # by label: "g", "d"
    notes: Sequence[str]
    warnings: Sequence[str]
    _text: Options

    def text(self) -> Options:
        """The options as an option file would state them. The copy is the caller's to change."""
        return copy.deepcopy(self._text)

    @property
    def channels(self) -> int:
        """Those that the generator takes."""
        arguments = self.networks["g"].arguments
        return arguments.get("in_chans", arguments.get("num_in_ch", 3))


def read_recipe(file: Path, overrides: list[str], training: bool, debug: bool = False) -> Recipe:
    opt, checker = read_options(file, overrides), Checker()
    try:
        notes = use_our_classes(opt)
        checker.check(opt, training)
        if debug:
            _shorten_for_debugging(opt)
        for section in opt["path"], *opt["datasets"].values(), *opt["optional_datasets"].values():
            _normalise_paths(section)
        networks = {
            label: Blueprint.from_options(
                opt[f"network_{label}"], opt["scale"] if label == "g" else None
            )
            for label in checker.network_labels
        }
        networks["g"].complete_arguments()  # refuses two scales
    except UserError as error:
        raise UserError(f"{file}: {error}") from error

    datasets = {
        key: filled(Data, {"name": key} | options, key=key, optional=optional)
        for section, optional in (("datasets", False), ("optional_datasets", True))
        for key, options in opt[section].items()
    }
    return Recipe(
        general=filled(General, opt),
        path=filled(Paths, opt["path"]),
        train=filled(Train, opt["train"]),
        val=filled(Validation, opt["val"]),
        logger=filled(Logging, opt["logger"]),
        dist_params=filled(Distribution, opt["dist_params"]),
        tile=filled(Tiles, opt["tile"]),
        datasets=datasets,
        networks=networks,
        notes=notes,
        warnings=[f"{file}: {warning}" for warning in checker.warnings],
        _text=copy.deepcopy({key: value for key, value in opt.items() if value != {}}),
    )


def _shorten_for_debugging(opt: Options) -> None:
    if not opt["name"].startswith("debug"):
        opt["name"] = f"debug_{opt['name']}"
    opt["val"]["val_freq"] = 8
    opt["logger"].update(print_freq=1, save_checkpoint_freq=8, use_tb_logger=False)


def _normalise_paths(section: Options) -> None:
    for key, value in section.items():
        if key.startswith(PATH_KEYS) and isinstance(value, str):
            section[key] = os.path.expanduser(value)
            if key.startswith("dataroot_"):
                section[key] = os.path.normpath(section[key])
