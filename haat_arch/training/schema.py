"""Catch mistakes in the options before anything is built."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from basicsr.models import lr_scheduler
from basicsr.utils import registry

from ..checkpoint.blueprint import find_network, parameters_of
from ..errors import UserError, closest, hint
from ..option_file import Options
from .optimizers import find_optimizer


class Rule(NamedTuple):
    words: str
    holds: Callable[[Any], bool]
    whole: bool = False  # 5e5 stands for 500000


def _number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _whole(least: int, most: float = 1e9) -> Rule:
    words = f"a whole number from {least} to {most:,.0f}"
    return Rule(words, lambda v: type(v) is int and least <= v <= most, whole=True)


def _one_of(*choices: str) -> Rule:
    return Rule(" or ".join(choices), lambda v: v in choices)


ANY = Rule("anything", lambda v: True)
TEXT = Rule("text", lambda v: isinstance(v, str) and bool(v))
FLAG = Rule("true or false", lambda v: isinstance(v, bool))
AUTO = Rule("true, false or auto", lambda v: isinstance(v, bool) or v == "auto")
MAP = Rule("a section of 'key: value' lines", lambda v: isinstance(v, dict))
NUMBER = Rule("a number", _number)
POSITIVE = Rule("a positive number", lambda v: _number(v) and v > 0)
NUMBERS = Rule("a list of numbers", lambda v: isinstance(v, list) and all(map(_number, v)))
STEPS = Rule(
    "a list of whole numbers", lambda v: NUMBERS.holds(v) and all(n == int(n) >= 0 for n in v)
)
COUNT, NATURAL = _whole(1), _whole(0)
SCHEDULERS = {
    "MultiStepLR": lr_scheduler.MultiStepRestartLR,
    "MultiStepRestartLR": lr_scheduler.MultiStepRestartLR,
    "CosineAnnealingRestartLR": lr_scheduler.CosineAnnealingRestartLR,
}

SECTIONS: dict[str, dict[str, Rule]] = {
    "": {
        "name": TEXT,
        "model_type": TEXT,
        "scale": COUNT,
        "num_gpu": Rule("auto or a count", lambda v: v == "auto" or NATURAL.holds(v)),
        "manual_seed": _whole(0, 2**32 - 1),
        "find_unused_parameters": FLAG,
        **dict.fromkeys(["datasets", "network_g", "path", "train", "val", "logger"], MAP),
        "dist_params": MAP,
    },
    "path": {
        **dict.fromkeys(["pretrain_network_g", "param_key_g", "resume_state"], TEXT),
        "strict_load_g": FLAG,
    },
    "train": {
        **dict.fromkeys(["optim_g", "scheduler", "pixel_opt", "perceptual_opt"], MAP),
        "total_iter": COUNT,
        "warmup_iter": _whole(-1),
        "ema_decay": Rule("in [0, 1)", lambda v: _number(v) and 0 <= v < 1),
        **dict.fromkeys(["bf16", "compile"], AUTO),
        **dict.fromkeys(["tf32", "triton"], FLAG),
        "accumulate": _whole(1, 4096),
        "grad_clip": POSITIVE,
        "max_bad_steps": COUNT,
    },
    "val": {"val_freq": COUNT, "save_img": FLAG, "pbar": FLAG, "suffix": TEXT, "metrics": MAP},
    "logger": {
        **dict.fromkeys(["print_freq", "save_checkpoint_freq", "keep_checkpoints"], COUNT),
        "use_tb_logger": FLAG,
        "wandb": MAP,
    },
    "dist_params": {"backend": TEXT, "port": _whole(1, 65535)},
}
DATASET = {
    **dict.fromkeys(["name", "type", "dataroot_gt", "dataroot_lq", "meta_info_file"], TEXT),
    "filename_tmpl": Rule("quoted text with {} in it", lambda v: TEXT.holds(v) and "{}" in v),
    "io_backend": MAP,
    "gt_size": COUNT,
    "batch_size_per_gpu": _whole(1, 65536),
    "num_worker_per_gpu": _whole(0, 256),
    **dict.fromkeys(["use_hflip", "use_rot", "pin_memory"], FLAG),
    "color": _one_of("y"),
    **dict.fromkeys(["mean", "std"], NUMBERS),
    # BasicSR's ways of hiding the cost of an epoch's start. Our stream of samples has none.
    **dict.fromkeys(["dataset_enlarge_ratio", "prefetch_mode", "num_prefetch_queue"], ANY),
    **dict.fromkeys(["use_shuffle", "persistent_workers"], ANY),
}
ARGUMENTS = {
    "lr": Rule("a number, 0 or more", lambda v: _number(v) and v >= 0),
    **dict.fromkeys(["weight_decay", "gamma", "eta_min", "loss_weight", "eps"], NUMBER),
    **dict.fromkeys(["betas", "restart_weights"], NUMBERS),
    **dict.fromkeys(["milestones", "periods", "restarts"], STEPS),
    "crop_border": NATURAL,
    "test_y_channel": FLAG,
    "better": _one_of("higher", "lower"),
}


class Checker:
    """Raises UserError for a mistake, and collects warnings about keys that nothing reads."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def check(self, opt: Options, training: bool) -> None:
        model_type, extra = opt.get("model_type") or "SRModel", set()
        if model_type != "SRModel":
            extra = _keys_read_by(_registered(registry.MODEL_REGISTRY, model_type, "model_type"))
        required = ["name", "model_type", "scale", "datasets", "network_g"]
        self.section(opt, "", SECTIONS[""], required + ["train"] * training, extra)
        for name, rules in SECTIONS.items():
            if name:
                needs = ["total_iter", "optim_g", "scheduler"] * (name == "train" and training)
                self.section(opt.setdefault(name, {}), f"{name}:", rules, needs, extra)

        for key in [key for key in opt if key in extra | {"network_g"} and "network_" in key]:
            self.call(opt[key], key, _find_network, rules={})
        for name, metric in opt["val"].get("metrics", {}).items():
            finder = _finder(registry.METRIC_REGISTRY)
            self.call(metric, f"val:metrics:{name}", finder, given=("img", "img2", "better"))
        self.datasets(opt, training)
        if training:
            self.training(opt["train"], model_type == "SRModel")

    def training(self, train: Options, ours: bool) -> None:
        for key, value in train.items():
            if key.startswith("optim_") and isinstance(value, dict):
                self.call(value, f"train:{key}", find_optimizer, given=("params",), needs=["lr"])
            elif key.endswith("_opt") and isinstance(value, dict):
                self.call(value, f"train:{key}", _finder(registry.LOSS_REGISTRY))
        self.call(train["scheduler"], "train:scheduler", _find_scheduler, given=("optimizer",))
        periods = train["scheduler"].get("periods")
        if periods is not None and (sum(periods) < train["total_iter"] - 1 or 0 in periods):
            raise UserError("train:scheduler:periods must be positive and add up to total_iter")
        if ours and not ("pixel_opt" in train or "perceptual_opt" in train):
            raise UserError("train:pixel_opt is missing")
        for key in () if ours else ("accumulate", "bf16", "compile"):
            if train.get(key) is True or (key == "accumulate" and train.get(key, 1) > 1):
                raise UserError(f"train:{key} works only with model_type SRModel")

    def datasets(self, opt: Options, training: bool) -> None:
        datasets = opt["datasets"] = {k: v for k, v in opt["datasets"].items() if v is not None}
        phases = ("train", "val") if training else ("test", "val")
        for key, dataset in datasets.items():
            where, phase = f"datasets:{key}", key.split("_")[0]
            if phase not in phases or (phase == "train" and key != "train"):
                allowed = "'train', 'val' or 'val_*'" if training else "'test' or 'test_*'"
                raise UserError(f"{where}: the key must be {allowed}{hint(key, phases)}")
            _require(dataset, where, MAP)
            needs, extra = ["type"] + ["batch_size_per_gpu"] * (phase == "train"), set()
            if dataset.get("type") == "PairedImageDataset":
                needs += ["dataroot_gt", "dataroot_lq"] + ["gt_size"] * (phase == "train")
            elif "type" in dataset:
                found = _registered(registry.DATASET_REGISTRY, dataset["type"], f"{where}:type")
                extra = _keys_read_by(found)
            self.section(dataset, f"{where}:", DATASET, needs, extra)
            backend = dataset.get("io_backend", {}).get("type", "disk")
            _require(backend, f"{where}:io_backend:type", _one_of("disk", "lmdb", "memcached"))
            if dataset.get("gt_size", 0) % opt["scale"]:
                raise UserError(f"{where}:gt_size must be a multiple of scale ({opt['scale']})")
        if not datasets or (training and "train" not in datasets):
            raise UserError(f"datasets:{phases[0]} is missing")
        names = [d.get("name", key) for key, d in datasets.items() if key != "train"]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"datasets: two have the name '{twice[0]}'")

    def section(
        self,
        section: Options,
        prefix: str,
        rules: dict[str, Rule],
        required: Collection[str] = (),
        extra: Collection[str] = (),
        closed: bool = False,
    ) -> None:
        """Check one mapping. Known keys with no value are dropped, as if they were absent."""
        for key, value in list(section.items()):
            if key in rules and rules[key] is not ANY and value is None:
                del section[key]
            elif key in rules:
                section[key] = _require(value, f"{prefix}{key}", rules[key])
            elif key not in extra:
                homes = [name for name, keys in SECTIONS.items() if key in keys]
                if match := closest(key, [*rules, *extra]):
                    raise UserError(f"unknown key {prefix}{key}; did you mean '{match}'?")
                if closed:
                    raise UserError(f"unknown key {prefix}{key}{hint(key, rules)}")
                if homes and key not in ("name", "scale"):
                    home = f"under '{homes[0]}:'" if homes[0] else "at the top level"
                    raise UserError(f"the key {prefix}{key} belongs {home}; check its indentation")
                self.warnings.append(f"unknown key {prefix}{key} is ignored")
        for key in required:
            if key not in section:
                raise UserError(f"{prefix}{key} is missing")

    def call(
        self,
        section: Any,
        where: str,
        find: Callable[[Any, str], Callable],
        given: Collection[str] = (),
        needs: Collection[str] = (),
        rules: dict[str, Rule] = ARGUMENTS,
    ) -> None:
        """Check a `type:` and its arguments against the signature of what it names."""
        if "type" not in _require(section, where, MAP):
            raise UserError(f"{where}:type is missing")
        parameters = parameters_of(find(section["type"], f"{where}:type")).values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known = {name: rules.get(name, ANY) for name in ["type", *given, *(p.name for p in named)]}
        required = [p.name for p in named if p.default is p.empty and p.name not in given]
        closed = not any(p.kind is p.VAR_KEYWORD for p in parameters)
        passed_on = () if closed or rules else section  # a network's **kwargs is its own affair
        self.section(section, f"{where}:", known, [*required, *needs], passed_on, closed)


def _require(value: Any, where: str, rule: Rule) -> Any:
    if rule.whole and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not rule.holds(value):
        raise UserError(f"{where} must be {rule.words}, got {value!r}")
    return value


def _registered(table: Any, name: Any, where: str) -> Any:
    entries = table if isinstance(table, dict) else dict(iter(table))
    if found := entries.get(str(name)) or entries.get(f"{name}_basicsr"):
        return found
    raise UserError(f"{where}: '{name}' is not registered{hint(name, entries)}")


def _finder(table: Any) -> Callable[[Any, str], Callable]:
    return lambda name, where: _registered(table, name, where)


def _find_network(name: Any, where: str) -> Callable:
    return find_network(str(name))


def _find_scheduler(name: Any, where: str) -> Callable:
    return _registered(SCHEDULERS, name, where)


def _keys_read_by(cls: type) -> set[str]:
    """BasicSR's classes declare no options, so take the quoted words in their source for keys."""
    words: set[str] = set()
    for base in cls.__mro__:
        with contextlib.suppress(OSError, TypeError):
            words.update(re.findall(r"""['"](\w+)['"]""", inspect.getsource(base)))
    return words
