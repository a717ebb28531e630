"""One endless, shuffled stream of samples that all ranks share.

A sample depends only on the seed and on its position in the stream. So a resumed run sees what an
unbroken one would, and two ranks see what one rank sees at twice the batch.
"""

from __future__ import annotations

import random
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from ..errors import UserError, first_line
from .run import Run

SAMPLE, EPOCH, STEP, SUBSTITUTE = range(4)  # separate families of seeds
TRIES = 32  # images drawn for one sample, before the data counts as unusable
# Python's default would have each worker import torch and BasicSR again, and pickle the data set.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def widened(sample: dict[str, Any], device: torch.device | None = None) -> dict[str, Any]:
    """A sample or a batch from `narrow_sample`, with its bytes as numbers in [0, 1]."""
    narrow = [key for key in ("lq", "gt") if sample[key].dtype == torch.uint8]
    ahead = device is not None and device.type == "cuda"  # the host need not wait for the copy
    return sample | {key: sample[key].to(device, non_blocking=ahead) / 255 for key in narrow}


class Drawn(NamedTuple):
    batch: Any  # None if some sample could not be had
    damage: list[str]  # a message for each image that was replaced


class Stream(Dataset):
    """Maps a position in the stream to the batch that starts there."""

    def __init__(self, dataset: Any, seed: int, batch: int) -> None:
        self.dataset, self.seed, self.batch = dataset, seed, batch
        self.epoch, self.order = -1, np.empty(0, int)
        self.is_narrow = hasattr(dataset, "narrow_sample")

    def sample(self, position: int, damage: list[str]) -> Any:
        epoch, place = divmod(position, len(self.dataset))
        if epoch != self.epoch:
            shuffler = np.random.default_rng(seed_of(self.seed, EPOCH, epoch))
            self.epoch, self.order = epoch, shuffler.permutation(len(self.dataset))
        index = int(self.order[place])
        for attempt in range(TRIES):
            seed_cpu(seed_of(self.seed, SAMPLE, position))
            try:
                return self.dataset.narrow_sample(index) if self.is_narrow else self.dataset[index]
            except Exception as error:  # other data sets fail on a damaged image in any way
                damage.append(self._described(error, index))
            index = seed_of(self.seed, SUBSTITUTE, position, attempt) % len(self.dataset)
        return None

    def _described(self, error: Exception, index: int) -> str:
        if isinstance(error, UserError):
            return str(error)
        paths = getattr(self.dataset, "paths", ())
        name = paths[index] if index < len(paths) else f"sample {index}"
        return f"{name}: {type(error).__name__}: {first_line(error)}"

    def __getitem__(self, start: int) -> Drawn:
        damage: list[str] = []
        samples = [self.sample(start + offset, damage) for offset in range(self.batch)]
        if any(sample is None for sample in samples):
            return Drawn(None, damage)
        if self.is_narrow and len({(each["lq"].dtype, each["gt"].dtype) for each in samples}) > 1:
            samples = [widened(sample) for sample in samples]
        return Drawn(default_collate(samples), damage)

    def arrived(self, drawn: Drawn, device: torch.device) -> Drawn:
        if self.is_narrow and drawn.batch is not None:
            return drawn._replace(batch=widened(drawn.batch, device))
        return drawn


@contextmanager
def batches(dataset: Any, run: Run, start: int, steps: int) -> Iterator[Iterator[Drawn]]:
    """This rank's batches for `steps` steps from position `start`. Workers start once."""
    size, data = run.batch.at_a_time, run.recipe.datasets["train"]
    end = start + steps * run.batch.whole
    stream = Stream(dataset, run.seed, size)
    loader = DataLoader(
        stream,
        batch_size=None,
        sampler=range(start + run.world.rank * size, end, size * run.world.size),
        num_workers=data.num_worker_per_gpu,
        multiprocessing_context=START_METHOD if data.num_worker_per_gpu else None,
        pin_memory=run.device.type == "cuda" and data.pin_memory,
        worker_init_fn=_ignore_stop_signals,
    )
    iterator = iter(loader)
    if loader.num_workers and hasattr(signal, "SIGCHLD"):
        # The loader's handler raises in mid-step when a worker dies. `next` notices that too.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield (stream.arrived(drawn, run.device) for drawn in iterator)
    finally:
        if loader.num_workers:
            iterator._shutdown_workers()  # type: ignore[attr-defined]


def _ignore_stop_signals(_: int) -> None:
    """Terminals and schedulers signal the workers too, which must outlive the last step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
