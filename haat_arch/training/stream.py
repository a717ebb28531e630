"""One endless, shuffled stream of samples that all ranks share.

A sample depends only on the seed and on its position in the stream. So a resumed run sees what an
unbroken one would, and two ranks see what one rank sees at twice the batch.
"""

from __future__ import annotations

import random
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from ..errors import UserError
from ..option_file import Options

SAMPLE, EPOCH, STEP = range(3)  # separate families of seeds


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Stream(Dataset):
    """Maps a position in the stream to the batch that starts there."""

    def __init__(self, dataset: Any, seed: int, batch: int) -> None:
        self.dataset, self.seed, self.batch = dataset, seed, batch
        self.epoch, self.order = -1, np.empty(0, int)

    def sample(self, position: int) -> Any:
        epoch, place = divmod(position, len(self.dataset))
        if epoch != self.epoch:
            shuffler = np.random.default_rng(seed_of(self.seed, EPOCH, epoch))
            self.epoch, self.order = epoch, shuffler.permutation(len(self.dataset))
        seed_cpu(seed_of(self.seed, SAMPLE, position))
        return self.dataset[int(self.order[place])]

    def __getitem__(self, start: int) -> Any:
        try:
            return default_collate([self.sample(start + i) for i in range(self.batch)])
        except UserError as error:
            return error  # raised in a worker, it would reach the user with a traceback


def batch_per_process(opt: Options) -> int:
    """As in BasicSR, one process that drives several GPUs takes a batch for each."""
    gpus = 1 if opt["dist"] else max(opt["num_gpu"], 1)
    return opt["datasets"]["train"]["batch_size_per_gpu"] * gpus


def samples_per_step(opt: Options) -> int:
    return batch_per_process(opt) * opt["world_size"] * opt["train"]["accumulate"]


@contextmanager
def batches(dataset: Any, opt: Options, start: int, steps: int) -> Iterator[Iterator[Any]]:
    """This rank's batches for `steps` steps from position `start`. Workers start once."""
    batch, settings = batch_per_process(opt), opt["datasets"]["train"]
    end = start + steps * samples_per_step(opt)
    loader = DataLoader(
        Stream(dataset, opt["manual_seed"], batch),
        batch_size=None,
        sampler=range(start + opt["rank"] * batch, end, batch * opt["world_size"]),
        num_workers=settings.get("num_worker_per_gpu", 0),
        pin_memory=bool(opt["num_gpu"]) and settings.get("pin_memory", True),
        worker_init_fn=_ignore_stop_signals,
    )
    iterator = iter(loader)
    try:
        yield iterator
    finally:
        if loader.num_workers:
            iterator._shutdown_workers()  # type: ignore[attr-defined]


def _ignore_stop_signals(_: int) -> None:
    """Terminals and schedulers signal the workers too, which must outlive the last step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
