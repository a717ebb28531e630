"""One run of a recipe: where it lies, what it runs on, and how its batch is made up."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import UserError
from ..option_file import Options
from .ranks import World
from .recipe import Recipe
from .schema import keys_read_by, registered_dataset
from .sections import Data

MOST_ACCUMULATED = 4096


class Batch(NamedTuple):
    at_a_time: int  # samples that one process takes in one pass
    processes: int
    accumulate: int

    @classmethod
    def plan(cls, recipe: Recipe, processes: int) -> Batch:
        most, whole = recipe.datasets["train"].batch_size_per_gpu, recipe.train.batch
        if whole is None:
            return cls(most, processes, recipe.train.accumulate or 1)
        share, left_over = divmod(whole, processes)
        if left_over:
            counts = [n for n in _divisors(whole) if n < processes]
            batches = [n * processes for n in (share, share + 1) if n]
            raise UserError(
                f"train:batch {whole} does not divide among {processes} processes. Use "
                f"{_either(counts)} of them (num_gpu), or a batch of {_either(batches)}"
            )
        if share > most and share % most:
            batches = [n * most * processes for n in (share // most, share // most + 1)]
            raise UserError(
                f"train:batch {whole} gives each of {processes} process(es) {share} samples, which "
                f"batch_size_per_gpu {most} does not divide. Set that to "
                f"{_either(_divisors(share))}, or the batch to {_either(batches)}"
            )
        batch = cls(min(share, most), processes, max(share // most, 1))
        if batch.accumulate > MOST_ACCUMULATED:
            raise UserError(f"train:batch {whole} takes over {MOST_ACCUMULATED} passes a step")
        if recipe.train.accumulate not in (None, batch.accumulate):
            raise UserError(
                f"train:batch {whole} makes accumulate {batch.accumulate}; remove one of the two"
            )
        return batch

    @property
    def whole(self) -> int:
        return self.at_a_time * self.processes * self.accumulate


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    training: bool
    root: Path  # holds experiments/, results/ and tb_logger/
    world: World
    seed: int = 0

    @property
    def name(self) -> str:
        return self.recipe.general.name

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def folder(self) -> Path:
        return self.root / ("experiments" if self.training else "results") / self.name

    @property
    def models(self) -> Path:
        return self.folder / "models"

    @property
    def states(self) -> Path:
        return self.folder / "training_states"

    @property
    def pictures(self) -> Path:
        return self.folder / "visualization"

    @cached_property
    def batch(self) -> Batch:
        return Batch.plan(self.recipe, self.world.size)

    def option_file(self) -> Options:
        """A recipe that gives this run again."""
        return self.recipe.text() | {"manual_seed": self.seed}

    # BasicSR's classes take one dictionary, and write to it. Each gets its own.

    def model_options(self) -> Options:
        recipe, opt = self.recipe, self.option_file()
        opt.update(is_train=self.training, root_path=str(self.root))
        opt.update(dist=self.world.is_launched, rank=self.world.rank, world_size=self.world.size)
        opt["num_gpu"] = int(self.device.type == "cuda")
        for label, blueprint in recipe.networks.items():
            opt[f"network_{label}"] = {"type": blueprint.name, **blueprint.complete_arguments()}
        for name in "path", "val", "logger":
            defaults = dataclasses.asdict(getattr(recipe, name))
            opt[name] = {k: v for k, v in defaults.items() if v is not None} | opt.get(name, {})
        opt["val"].setdefault("suffix", None)
        opt["datasets"] = {key: self.data_options(data) for key, data in recipe.datasets.items()}
        opt["path"].update(log=str(self.folder), visualization=str(self.pictures))
        if self.training:
            opt["train"].setdefault("warmup_iter", recipe.train.warmup_iter)
            opt["path"].update(experiments_root=str(self.folder), models=str(self.models))
            opt["path"].update(training_states=str(self.states))
        else:
            opt["path"].update(results_root=str(self.folder))
        return opt

    def data_options(self, data: Data) -> Options:
        text = self.recipe.text()["optional_datasets" if data.optional else "datasets"][data.key]
        opt = {"name": data.name, **text, "phase": data.phase, "scale": self.recipe.general.scale}
        if self.recipe.channels == 1:
            opt.setdefault("color", "y")
        # HAT and DRCT have their own RealESRGANDataset, with another name for this key.
        maker = registered_dataset(data.type)
        if data.meta_info_file and maker and "meta_info_file" not in keys_read_by(maker):
            opt.setdefault("meta_info", data.meta_info_file)
        return opt
