"""`basicsr train`."""

from __future__ import annotations

import os
import random
import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from basicsr.utils import MessageLogger, get_root_logger, set_random_seed
from tqdm import tqdm

from ..devices import keep_freed_memory, tf32
from ..errors import Stopped, UserError
from ..option_file import Options
from . import logs, ranks, resume, stream
from .dataset import make_dataset
from .folder import RunFolder
from .model import make_model
from .options import load_options
from .validation import validate


def train(args: Namespace, root: Path) -> None:
    opt, notes = load_options(args, training=True, root=root)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(ranks.joined(opt, args.launcher))
        path = ranks.from_first(lambda: stack.enter_context(RunFolder(opt).claimed(notes)))
        fresh = {"iter": 0, "samples": 0, "fixed": resume.fixed_options(opt)}
        state = resume.prepare(opt, path) if path else fresh
        opt.setdefault("manual_seed", ranks.from_first(lambda: random.randrange(2**31)))
        stack.enter_context(logs.log_to_file(opt, notes))
        stack.enter_context(tf32(opt["train"].get("tf32", True)))
        trainer = Trainer(opt, state, stack.enter_context(logs.tensorboard(opt)))
        del state
        with _noting_stop_signals(trainer.signals):
            finished = trainer.run()
    if not finished:
        message = f"Stopped and saved at step {trainer.step}; continue with --auto_resume"
        raise Stopped(message, next(iter(trainer.signals), signal.SIGTERM))


@contextmanager
def _noting_stop_signals(received: list[int]) -> Iterator[None]:
    kinds = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield
    finally:
        for kind, handler in zip(kinds, before, strict=True):
            signal.signal(kind, handler)


class Trainer:
    def __init__(self, opt: Options, state: dict[str, Any], board: Any) -> None:
        self.opt, self.board, self.log = opt, board, get_root_logger()
        self.folder = None if opt["rank"] else RunFolder(opt)
        self.step = self.saved_step = state["iter"]
        self.samples, self.fixed = state["samples"], state["fixed"]
        self.signals: list[int] = []
        self.bad_steps = 0

        set_random_seed(opt["manual_seed"])
        datasets = {key: make_dataset(settings) for key, settings in opt["datasets"].items()}
        self.train_set, self.val_sets = datasets.pop("train"), list(datasets.values())
        self.model = make_model(opt)
        if self.step:
            resume.restore(self.model, state)
        self.log.info(
            f"{'Resuming' if self.step else 'Starting'} at step {self.step:,} of "
            f"{opt['train']['total_iter']:,}: {stream.samples_per_step(opt)} samples a step, "
            f"{opt['world_size']} process(es), seed {opt['manual_seed']}"
        )

    @property
    def epoch(self) -> int:
        return self.samples // len(self.train_set)

    def run(self) -> bool:
        """Train to `total_iter`. Returns False if a signal stopped the run first."""
        opt, total = self.opt, self.opt["train"]["total_iter"]
        # Score a warm start before it changes, and repeat a validation that a kill may have cut.
        if opt["path"].get("pretrain_network_g") and self.step < total and not self.validate():
            return False
        # The logger prints five letters of the name, and keeps "debug" runs out of TensorBoard.
        shown = {"name": opt["name"][:5].replace("debug", "Debug")}
        shown["logger"] = opt["logger"] | {"use_tb_logger": self.board is not None}
        shown["train"] = {"total_iter": total + 1}  # its ETA is one step short
        report = MessageLogger(opt | shown, self.step + 1, self.board)
        quiet = opt["rank"] > 0 or None
        with (
            stream.batches(self.train_set, opt, self.samples, total - self.step) as batches,
            tqdm(total=total, initial=self.step, unit="step", leave=False, disable=quiet) as bar,
        ):
            while self.step < total:
                stop = self.take_step(batches, report)
                bar.update()
                if stop or self.step % opt["logger"]["save_checkpoint_freq"] == 0:
                    self.save()
                if self.step < total and (stop or not self.validate()):
                    self.save()
                    return False
        self.save()
        if self.folder:
            self.model.save(self.epoch, -1)
        self.log.info(f"End of training. The weights are in {opt['path']['models']}{os.sep}")
        return self.validate(always=True)

    def take_step(self, batches: Iterator[Any], report: MessageLogger) -> bool:
        opt, model, began = self.opt, self.model, time.perf_counter()
        data = [next(batches) for _ in range(opt["train"]["accumulate"])]
        for error in (batch for batch in data if isinstance(batch, UserError)):
            self.save()
            raise error
        loaded = time.perf_counter()

        self.step += 1
        self.samples += stream.samples_per_step(opt)
        set_random_seed(stream.seed_of(opt["manual_seed"], stream.STEP, self.step, opt["rank"]))
        model.update_learning_rate(self.step, opt["train"]["warmup_iter"])
        stop = model.step(data, self.step, bool(self.signals))

        self.bad_steps = 0 if model.finite else self.bad_steps + 1
        if not model.finite:
            self.log.warning(f"Step {self.step} was skipped: its loss or gradient is not finite")
            if self.bad_steps >= min(opt["train"]["max_bad_steps"], opt["train"]["total_iter"]):
                raise UserError(f"{self.bad_steps} steps in a row were not finite; lower lr")
        elif self.step % opt["logger"]["print_freq"] == 0:
            report(
                {"epoch": self.epoch, "iter": self.step, "lrs": model.get_current_learning_rate()}
                | {"time": time.perf_counter() - began, "data_time": loaded - began}
                | model.get_current_log()
            )
        return stop

    def save(self) -> None:
        if self.folder and self.step != self.saved_step:
            state = {"samples": self.samples, "fixed": self.fixed, "seed": self.opt["manual_seed"]}
            self.folder.save(self.model, self.epoch, self.step, state)
            self.log.info(f"Saved step {self.step}")
        self.saved_step = self.step

    def validate(self, always: bool = False) -> bool:
        """Validate if it is time to. Returns False if a signal cut that short."""
        due = always or self.step % self.opt["val"]["val_freq"] == 0
        for dataset in self.val_sets if due else ():
            scores = validate(
                self.model, dataset, self.step, self.board, lambda: bool(self.signals)
            )
            if scores is None:
                return False
            if scores and self.step and self.folder and dataset is self.val_sets[0]:
                first = next(iter(scores.values()))
                self.folder.keep_if_best(self.model, self.step, dataset.opt["name"], first)
        return True
