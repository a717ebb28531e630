"""Catch mistakes in the options before anything is built."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from basicsr.models import lr_scheduler
from basicsr.utils import registry

from ..checkpoint.blueprint import find_network, parameters_of
from ..data.damage import Damage
from ..errors import UserError, closest, hint
from ..option_file import Options
from . import losses  # noqa: F401 (registers ours)
from .family import explain_network
from .optimizers import find_optimizer
from .rules import ANY, FLAG, MAP, NATURAL, NUMBER, NUMBERS, SHARE, STEPS, Rule, is_number, one_of
from .sections import SECTIONS, Data, General, rules_of

SCHEDULERS = {
    "MultiStepLR": lr_scheduler.MultiStepRestartLR,
    "MultiStepRestartLR": lr_scheduler.MultiStepRestartLR,
    "CosineAnnealingRestartLR": lr_scheduler.CosineAnnealingRestartLR,
}
KEYS = {name: rules_of(section) for name, section in SECTIONS.items()}
KEYS[""] = rules_of(General) | dict.fromkeys(
    [*SECTIONS, "datasets", "optional_datasets", "network_g", "network_d"], MAP
)
# BasicSR's ways of hiding the cost of an epoch's start. Our stream of samples has none.
NOT_NEEDED = (
    *("dataset_enlarge_ratio", "prefetch_mode", "num_prefetch_queue"),
    *("use_shuffle", "persistent_workers"),
)
OUR_DATASETS = {
    "PairedImageDataset": ["dataroot_gt", "dataroot_lq"],
    "HRImageDataset": ["dataroot_gt"],
}
ARGUMENTS = {
    "lr": Rule("a number, 0 or more", lambda v: is_number(v) and v >= 0),
    **dict.fromkeys(["weight_decay", "gamma", "eta_min", "loss_weight", "eps"], NUMBER),
    **dict.fromkeys(["betas", "restart_weights"], NUMBERS),
    **dict.fromkeys(["milestones", "periods", "restarts"], STEPS),
    "chroma_weight": SHARE,
    "crop_border": NATURAL,
    "test_y_channel": FLAG,
    "better": one_of("higher", "lower"),
}
DIRECTIONS = {"higher": "psnr|ssim", "lower": "niqe|lpips|dists|fid|brisque|mse|mae"}


def direction_of(metric: Any) -> str | None:
    """Whether "higher" or "lower" is better, if the metric says so or is a usual one."""
    known = (way for way, names in DIRECTIONS.items() if re.search(names, metric["type"], re.I))
    return metric.get("better") or next(known, None)


def is_read_by_us(kind: str, backend: str | None) -> bool:
    """Whether ImagePairs serves a data set. BasicSR builds the others."""
    return kind in OUR_DATASETS and backend != "memcached"


class Checker:
    """Raises UserError for a mistake, and collects warnings about keys that nothing reads.

    It leaves the options tidy: every section is there, and keys with no value are gone.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.network_labels: list[str] = []  # of the networks that the model builds

    def check(self, opt: Options, training: bool) -> None:
        model = registered_model(opt.get("model_type") or "SRModel")
        extra = set() if model.__name__ == "SRModel" else keys_read_by(model)
        required = ["name", "model_type", "scale", "datasets", "network_g"]
        self.section(opt, "", KEYS[""], [*required, "train"] if training else required, extra)
        for name in SECTIONS:
            needs = ["total_iter", "optim_g", "scheduler"] if name == "train" and training else []
            self.section(opt.setdefault(name, {}), f"{name}:", KEYS[name], needs, extra)
        folder = Path(opt["name"])
        if folder.is_absolute() or ".." in folder.parts or not folder.parts:
            raise UserError(f"name must be a folder's name, got {opt['name']!r}")

        self.networks(opt, extra)
        for name, metric in opt["val"].get("metrics", {}).items():
            self.call(metric, f"val:metrics:{name}", _find_metric, given=("img", "img2", "better"))
        self.datasets(opt, training)
        if training:
            self.training(opt)

    def networks(self, opt: Options, extra: Collection[str]) -> None:
        if opt["network_g"].get("type") == "HAAT":
            explain_network(opt["network_g"])
        for key in opt:
            if key.startswith("network_") and (key == "network_g" or key in extra):
                self.call(opt[key], key, _find_network, rules={})
                self.network_labels.append(key.removeprefix("network_"))
            elif key == "network_d":
                self.warnings.append(
                    f"network_d is ignored, as {opt['model_type']} has no use for it"
                )

    def training(self, opt: Options) -> None:
        train = opt["train"]
        for key, value in train.items():
            if key.startswith("optim_") and isinstance(value, dict):
                self.call(value, f"train:{key}", find_optimizer, given=("params",), needs=["lr"])
            elif key.endswith("_opt") and isinstance(value, dict):
                self.call(value, f"train:{key}", _find_loss)
        self.call(train["scheduler"], "train:scheduler", _find_scheduler, given=("optimizer",))
        periods = train["scheduler"].get("periods")
        if periods is not None and (sum(periods) < train["total_iter"] - 1 or 0 in periods):
            raise UserError("train:scheduler:periods must be positive and add up to total_iter")
        if opt["model_type"] == "SRModel" and not {"pixel_opt", "perceptual_opt"} & train.keys():
            raise UserError("train:pixel_opt is missing")
        name, first = next(iter(opt["val"].get("metrics", {}).items()), (None, None))
        if first and not direction_of(first):
            raise UserError(
                f"val:metrics:{name} picks the best weights; give it better: higher or lower"
            )

    def datasets(self, opt: Options, training: bool) -> None:
        phases = ("train", "val") if training else ("test", "val")
        names, keys = [], []
        for section in "datasets", "optional_datasets":
            opt[section] = {k: v for k, v in opt.get(section, {}).items() if v is not None}
            for key, dataset in opt[section].items():
                where, phase = f"{section}:{key}", key.split("_")[0]
                if phase not in phases or (phase == "train" and where != "datasets:train"):
                    allowed = "'train', 'val' or 'val_*'" if training else "'test' or 'test_*'"
                    raise UserError(f"{where}: the key must be {allowed}{hint(key, phases)}")
                self.dataset(MAP.checked(dataset, where), where, phase == "train", opt["scale"])
                keys.append(key)
                if phase != "train":
                    names.append(dataset.get("name", key))
        if not opt["datasets"] or (training and "train" not in opt["datasets"]):
            raise UserError(f"datasets:{phases[0]} is missing")
        for what, words in ("name", names), ("key", keys):
            if twice := [word for word in words if words.count(word) > 1]:
                raise UserError(f"datasets: two have the {what} '{twice[0]}'")

    def dataset(self, dataset: Options, where: str, for_training: bool, scale: int) -> None:
        needs = ["type", "batch_size_per_gpu"] if for_training else ["type"]
        kind, extra = str(dataset.get("type")), set()
        if kind in OUR_DATASETS:
            needs += [*OUR_DATASETS[kind], "gt_size"] if for_training else OUR_DATASETS[kind]
        elif "type" in dataset:
            known = dict(iter(registry.DATASET_REGISTRY)) | OUR_DATASETS
            extra = keys_read_by(_registered(known, kind, f"{where}:type"))
        rules = rules_of(Data) | dict.fromkeys(NOT_NEEDED, ANY)
        if kind not in OUR_DATASETS:  # video sets list several folders
            rules |= {key: ANY for key in rules if key.startswith("dataroot_")}
        self.section(dataset, f"{where}:", rules, needs, extra)
        if dataset.get("damage") and kind != "HRImageDataset":
            raise UserError(f"{where}:damage needs type: HRImageDataset")
        if isinstance(dataset.get("damage"), dict):
            shares = {field.name: SHARE for field in dataclasses.fields(Damage)}
            self.section(dataset["damage"], f"{where}:damage:", shares, closed=True)
        backend = dataset.get("io_backend", {}).get("type", "disk")
        one_of("disk", "lmdb", "memcached").checked(backend, f"{where}:io_backend:type")
        is_ours = is_read_by_us(kind, backend)
        if dataset.get("shuffle_channels") and not is_ours and "shuffle_channels" not in extra:
            kinds = " or ".join(OUR_DATASETS)
            raise UserError(f"{where}:shuffle_channels needs {kinds}, from a folder or an LMDB")
        if dataset.get("gt_size", 0) % scale:
            raise UserError(f"{where}:gt_size must be a multiple of scale ({scale})")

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
                section[key] = rules[key].checked(value, f"{prefix}{key}")
            elif key not in extra:
                places = [name for name, keys in KEYS.items() if key in keys]
                if match := closest(key, [*rules, *extra]):
                    raise UserError(f"unknown key {prefix}{key}; did you mean '{match}'?")
                if closed:
                    raise UserError(f"unknown key {prefix}{key}{hint(key, rules)}")
                if places and key not in ("name", "scale"):
                    place = f"under '{places[0]}:'" if places[0] else "at the top level"
                    raise UserError(f"the key {prefix}{key} belongs {place}; check its indentation")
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
        if "type" not in MAP.checked(section, where):
            raise UserError(f"{where}:type is missing")
        parameters = parameters_of(find(section["type"], f"{where}:type")).values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known = {name: rules.get(name, ANY) for name in ["type", *given, *(p.name for p in named)]}
        required = [p.name for p in named if p.default is p.empty and p.name not in given]
        closed = not any(p.kind is p.VAR_KEYWORD for p in parameters)
        passed_on = () if closed or rules else section  # a network's **kwargs is its own affair
        self.section(section, f"{where}:", known, [*required, *needs], passed_on, closed)


def registered_dataset(name: str) -> Any:
    return _lookup(dict(iter(registry.DATASET_REGISTRY)), name)


def registered_model(name: str) -> Any:
    return _registered(registry.MODEL_REGISTRY, name, "model_type")


@functools.cache
def keys_read_by(cls: type) -> set[str]:
    """BasicSR's classes declare no options, so take the quoted words in their source for keys."""
    words: set[str] = set()
    for base in cls.__mro__:
        with contextlib.suppress(OSError, TypeError):
            words.update(re.findall(r"""['"](\w+)['"]""", inspect.getsource(base)))
    return words


def _lookup(entries: dict[str, Any], name: Any) -> Any:
    return entries.get(str(name)) or entries.get(f"{name}_basicsr")


def _registered(table: Any, name: Any, where: str) -> Any:
    entries = table if isinstance(table, dict) else dict(iter(table))
    if found := _lookup(entries, name):
        return found
    raise UserError(f"{where}: '{name}' is not registered{hint(name, entries)}")


def _find_metric(name: Any, where: str) -> Callable:
    return _registered(registry.METRIC_REGISTRY, name, where)


def _find_loss(name: Any, where: str) -> Callable:
    return _registered(registry.LOSS_REGISTRY, name, where)


def _find_network(name: Any, where: str) -> Callable:
    return find_network(str(name))


def _find_scheduler(name: Any, where: str) -> Callable:
    return _registered(SCHEDULERS, name, where)
