"""The options that we read, each with its rule and its default."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from . import rules
from .rules import AUTO, COUNT, FLAG, MAP, NUMBERS, POSITIVE, TEXT, Rule, integer

Auto = bool | Literal["auto"]


def option(rule: Rule, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule})


def rules_of(section: Any) -> dict[str, Rule]:
    fields = dataclasses.fields(section)
    return {field.name: field.metadata["rule"] for field in fields if field.metadata}


def filled[Section](
    section: type[Section], options: Mapping[str, Any], /, **others: Any
) -> Section:
    """A section, from options that have been checked."""
    known = rules_of(section)
    return section(**{key: value for key, value in options.items() if key in known}, **others)


@dataclass(frozen=True)
class General:
    name: str = option(TEXT)
    model_type: str = option(TEXT)
    scale: int = option(COUNT)
    num_gpu: int | Literal["auto"] = option(rules.GPUS, "auto")
    manual_seed: int | None = option(integer(0, 2**32 - 1))
    find_unused_parameters: bool = option(FLAG, False)


@dataclass(frozen=True)
class Paths:
    pretrain_network_g: str | None = option(TEXT)
    param_key_g: str = option(TEXT, "params_ema")  # the weights that were validated
    strict_load_g: bool = option(FLAG, True)
    pretrain_network_d: str | None = option(TEXT)
    param_key_d: str = option(TEXT, "params")
    strict_load_d: bool = option(FLAG, True)
    resume_state: str | None = option(TEXT)


@dataclass(frozen=True)
class Train:
    total_iter: int = option(COUNT)
    warmup_iter: int = option(integer(-1), -1)
    batch: int | None = option(integer(1, 2**20))
    accumulate: int | None = option(integer(1, 4096))
    ema_decay: float = option(rules.FRACTION, 0.0)
    grad_clip: float | None = option(POSITIVE)
    max_bad_steps: int = option(COUNT, 10)
    bf16: Auto = option(AUTO, False)
    compile: Auto = option(AUTO, False)
    cuda_graphs: bool = option(FLAG, False)
    tf32: bool = option(FLAG, True)
    triton: bool = option(FLAG, False)
    # BasicSR's models build these.
    optim_g: Mapping[str, Any] = option(MAP)
    optim_d: Mapping[str, Any] | None = option(MAP)
    scheduler: Mapping[str, Any] = option(MAP)
    pixel_opt: Mapping[str, Any] | None = option(MAP)
    perceptual_opt: Mapping[str, Any] | None = option(MAP)


@dataclass(frozen=True)
class Validation:
    val_freq: int = option(COUNT, 5000)
    save_img: bool = option(FLAG, False)
    pbar: bool | None = option(FLAG)  # None: in a test, but not in training
    suffix: str | None = option(TEXT)
    metrics: Mapping[str, Mapping[str, Any]] | None = option(MAP)


@dataclass(frozen=True)
class Logging:
    print_freq: int = option(COUNT, 100)
    save_checkpoint_freq: int = option(COUNT, 5000)
    keep_checkpoints: int | None = option(COUNT)
    use_tb_logger: bool = option(FLAG, False)
    wandb: Mapping[str, Any] | None = option(MAP)


@dataclass(frozen=True)
class Distribution:
    backend: str = option(TEXT, "nccl")
    port: int | None = option(integer(1, 65535))


@dataclass(frozen=True)
class Tiles:
    """As in HAT and DRCT: each tile is run with a margin, which is then cut off."""

    tile_size: int | None = option(COUNT)
    tile_pad: int = option(rules.NATURAL, 32)


@dataclass(frozen=True)
class Data:
    key: str  # under `datasets:`
    optional: bool = False
    name: str = option(TEXT)
    type: str = option(TEXT)
    dataroot_gt: str = option(TEXT)
    dataroot_lq: str = option(TEXT)
    meta_info_file: str | None = option(TEXT)
    filename_tmpl: str | None = option(rules.TEMPLATE)
    io_backend: Mapping[str, Any] | None = option(MAP)
    gt_size: int = option(COUNT, 0)
    batch_size_per_gpu: int = option(integer(1, 65536), 1)
    num_worker_per_gpu: int = option(integer(0, 256), 0)
    use_hflip: bool = option(FLAG, False)
    use_rot: bool = option(FLAG, False)
    shuffle_channels: float = option(rules.SHARE, 0)
    pin_memory: bool = option(FLAG, True)
    color: str | None = option(rules.one_of("y"))
    mean: list[float] | None = option(NUMBERS)
    std: list[float] | None = option(NUMBERS)
    peak: float | None = option(POSITIVE)
    check_alignment: bool = option(FLAG, True)
    damage: bool | Mapping[str, float] = option(rules.FLAG_OR_MAP, False)

    @property
    def phase(self) -> str:
        return self.key.split("_")[0]


SECTIONS: dict[str, Any] = {
    "path": Paths,
    "train": Train,
    "val": Validation,
    "logger": Logging,
    "dist_params": Distribution,
    "tile": Tiles,
}
