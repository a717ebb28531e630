"""From the command line to the checked and completed options that BasicSR's builders take."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

import torch

from ..checkpoint.blueprint import Blueprint
from ..errors import UserError
from ..option_file import Options, read_options
from .schema import Checker

DEFAULTS: dict[str, Options] = {
    "train": {"warmup_iter": -1, "accumulate": 1, "max_bad_steps": 10},
    "val": {"val_freq": 5000, "save_img": False, "suffix": None},
    "logger": {"print_freq": 100, "save_checkpoint_freq": 5000, "use_tb_logger": False},
}


def load_options(args: Namespace, training: bool, root: Path) -> tuple[Options, list[str]]:
    """The options and the warnings about them. Runs are kept under `root`."""
    opt, checker = read_options(args.opt, args.force_yml), Checker()
    try:
        checker.check(opt, training)
        _complete(opt, args, training, root)
    except UserError as error:
        raise UserError(f"{args.opt}: {error}") from error
    return opt, [f"{args.opt}: {warning}" for warning in checker.warnings]


def _complete(opt: Options, args: Namespace, training: bool, root: Path) -> None:
    for section, defaults in DEFAULTS.items():
        opt[section] = defaults | opt[section]
    opt.update(is_train=training, auto_resume=args.auto_resume, debug=args.debug)
    if args.debug:
        opt["name"] = opt["name"] if opt["name"].startswith("debug") else f"debug_{opt['name']}"
        opt["val"]["val_freq"] = 8
        opt["logger"].update(print_freq=1, save_checkpoint_freq=8)
    name = Path(opt["name"])
    if name.is_absolute() or ".." in name.parts or not name.parts:
        raise UserError(f"name must be a folder's name, got {opt['name']!r}")

    gpus = torch.cuda.device_count()
    if opt.setdefault("num_gpu", "auto") == "auto":
        opt["num_gpu"] = gpus
    elif opt["num_gpu"] and not gpus:
        raise UserError(f"num_gpu is {opt['num_gpu']} but there is no GPU; set it to auto or 0")

    network = opt["network_g"]
    network.update(Blueprint.from_options(network, opt["scale"]).complete_arguments())
    for key, dataset in opt["datasets"].items():
        dataset.update(phase=key.split("_")[0], scale=opt["scale"])
        dataset.setdefault("name", key)
        if network.get("in_chans", network.get("num_in_ch")) == 1:
            dataset.setdefault("color", "y")
        for folder in {"dataroot_gt", "dataroot_lq"} & dataset.keys():
            dataset[folder] = os.path.normpath(os.path.expanduser(dataset[folder]))

    paths = opt["path"]
    for key, value in paths.items():
        if isinstance(value, str) and (key == "resume_state" or "pretrain_network" in key):
            paths[key] = os.path.expanduser(value)
    home = root / ("experiments" if training else "results") / name
    opt["root_path"] = str(root)
    paths.update(log=str(home), visualization=str(home / "visualization"))
    paths["experiments_root" if training else "results_root"] = str(home)
    if training:
        paths.update(models=str(home / "models"), training_states=str(home / "training_states"))
