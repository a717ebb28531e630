"""`basicsr train`."""

from __future__ import annotations

import dataclasses
import os
import random
import signal
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from basicsr.utils import get_root_logger, set_random_seed
from tqdm import tqdm

from ..devices import keep_freed_memory, tf32
from ..errors import Stopped, UserError, first_line
from . import logs, ranks, resume, speed, steps, stream
from .dataset import make_datasets
from .folder import RunFolder
from .model import make_model
from .recipe import read_recipe
from .run import Batch, Run
from .state import Progress, read_state
from .validation import validate


def train(args: Namespace, root: Path) -> None:
    recipe = read_recipe(args.opt, args.force_yml, training=True, debug=args.debug)
    gpus = ranks.count_gpus(recipe, training=True)
    if gpus > 1 and args.launcher == "none" and not ranks.under_launcher():
        from .launch import launch

        Batch.plan(recipe, gpus)  # so that a mistake is reported once
        launch(gpus, args.argv)
        return

    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    with ranks.joined(recipe, args.launcher, training=True) as world, ExitStack() as stack:
        Batch.plan(recipe, world.size)
        folder = RunFolder(Run(recipe, True, root, world))
        claim = folder.claimed(args.auto_resume, args.debug)
        path = world.from_first(lambda: stack.enter_context(claim))
        state = read_state(recipe, path) if path else {}
        progress = Progress.of(state)
        if path:
            resume.check_options(recipe, progress, path)
        seeds = recipe.general.manual_seed, progress.seed, random.randrange(2**31)
        seed = world.from_first(lambda: next(seed for seed in seeds if seed is not None))
        run = dataclasses.replace(folder.run, seed=seed)

        stack.enter_context(logs.log_to_file(run, folder.notes))
        stack.enter_context(tf32(recipe.train.tf32))
        trainer = Trainer(run, progress, stack.enter_context(logs.tensorboard(run)), bool(path))
        if path:
            resume.restore(trainer.model, state, path)
        del state
        with _noting_stop_signals(trainer.signals):
            ending = trainer.train()
    if ending:
        raise ending


@contextmanager
def _noting_stop_signals(received: list[int]) -> Iterator[None]:
    kinds = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield
    finally:
        for kind, handler in zip(kinds, before, strict=True):
            signal.signal(kind, handler)


class Taken(NamedTuple):
    """A step whose report has not been read yet."""

    step: int
    rates: list[float]
    seconds: tuple[float, float]
    report: steps.Report


class Trainer:
    def __init__(self, run: Run, progress: Progress, board: logs.Board, resuming: bool) -> None:
        self.run, self.recipe, self.board, self.log = run, run.recipe, board, get_root_logger()
        self.folder = None if run.world.rank else RunFolder(run)
        self.progress = dataclasses.replace(
            progress,
            seed=run.seed,
            fixed=progress.fixed or resume.fixed_options(run.recipe),
            named_state=run.recipe.path.resume_state or "",
        )
        self.samples = progress.samples or progress.iter * run.batch.whole
        self.saved_step = progress.iter
        self.unread: deque[Taken] = deque()
        self.signals: list[int] = []
        self.damaged: set[str] = set()
        self.bad_steps = 0

        set_random_seed(run.seed)
        datasets = make_datasets(run)
        self.train_set, self.val_sets = datasets.pop("train"), list(datasets.values())
        set_random_seed(run.seed)  # the starting weights do not depend on the data
        self.model = make_model(run, resuming)
        if getattr(self.model, "queue_size", 0) % run.batch.at_a_time:
            raise UserError(
                f"queue_size must be a multiple of a GPU's batch, {run.batch.at_a_time}"
            )
        self.stepper = steps.make_stepper(self.model)
        self.will_compile = speed.tune(self.model)
        self.step_log = logs.StepLog(run, progress.iter + 1, board)

    @property
    def step(self) -> int:
        return self.progress.iter

    @property
    def epoch(self) -> int:
        return self.samples // len(self.train_set)

    def train(self) -> Stopped | UserError | None:
        """Train to `total_iter`. Returns what ended the run before that, once it is saved."""
        run, total, batch = self.run, self.recipe.train.total_iter, self.run.batch
        self.log.info(
            f"{'Resuming' if self.step else 'Starting'} at step {self.step:,} of {total:,}: "
            f"{batch.whole} samples a step, as {batch.accumulate} x {batch.at_a_time} on each of "
            f"{batch.processes} process(es); seed {run.seed}"
        )
        # Score a warm start before it changes, and repeat a validation that a kill may have cut.
        if (self.step or self.recipe.path.pretrain_network_g) and self.step < total:
            self.validate_if_due()
        hidden = True if run.world.rank else None  # None: unless there is a terminal
        with (
            stream.batches(self.train_set, run, self.samples, total - self.step) as source,
            tqdm(total=total, initial=self.step, unit="step", leave=False, disable=hidden) as bar,
        ):
            while self.step < total:
                began = time.perf_counter()
                batches, problem = self.draw(source)
                if run.world.anyone(bool(problem or self.is_told_to_stop())):
                    return self.stop(problem)
                self.take_step(batches, began)
                bar.update()
                if self.step % self.recipe.logger.save_checkpoint_freq == 0:
                    self.save()
                if self.step < total:
                    self.validate_if_due()
        self.save()
        if self.folder:
            self.model.save(self.epoch, -1)
        self.log.info(f"End of training. The weights are in {run.models}{os.sep}")
        return None if self.validate() else self.stop(None)

    def is_told_to_stop(self) -> bool:
        return bool(self.signals) or self.run.world.is_orphaned

    def stop(self, problem: str | None) -> Stopped | UserError:
        self.save()
        saved = f"Stopped and saved at step {self.step}"
        if problems := [each for each in self.run.world.gather(problem) if each]:
            return UserError(f"{problems[0]}. {saved}")
        number = self.signals[0] if self.signals else signal.SIGTERM
        return Stopped(f"{saved}; continue with --auto_resume", number)

    def draw(self, source: Iterator[stream.Drawn]) -> tuple[list[Any], str | None]:
        """The next step's batches, or what keeps the run from going on."""
        try:
            drawn = [next(source) for _ in range(self.run.batch.accumulate)]
        except (EOFError, OSError, RuntimeError) as error:
            return [], f"the data loader failed: {first_line(error)}"
        for message in (message for each in drawn for message in each.damage):
            if message not in self.damaged:
                self.damaged.add(message)
                # As an error, which every rank shows.
                self.log.error(f"{message}; another sample takes its place")
        count, allowed = len(self.damaged), min(max(len(self.train_set) // 100, 3), 100)
        if count > allowed or any(each.batch is None for each in drawn):
            return [], f"{count} training images are unusable, such as {min(self.damaged)}"
        return [each.batch for each in drawn], None

    def take_step(self, batches: list[Any], began: float) -> None:
        run, loaded = self.run, time.perf_counter()
        self.progress.iter += 1
        self.samples += run.batch.whole
        set_random_seed(stream.seed_of(run.seed, stream.STEP, self.step, run.world.rank))
        self.model.update_learning_rate(self.step, self.recipe.train.warmup_iter)
        if self.will_compile:
            self.log.info("Compiling the blocks, which can take minutes the first time")
        report = self.stepper(batches, self.step)
        seconds = time.perf_counter() - began, loaded - began
        self.step_log.note_end_of(self.step)
        if self.will_compile:
            self.log.info(f"Compiled in {seconds[0]:.0f} s")
            self.will_compile = False
        self.unread.append(
            Taken(self.step, self.model.get_current_learning_rate(), seconds, report)
        )
        self.read_reports(leave=1 if steps.reads_late(run.device) else 0)

    def read_reports(self, leave: int = 0) -> None:
        """Read a GPU's report a step late, and it always has the next step to work on."""
        while len(self.unread) > leave:
            step, rates, seconds, report = self.unread.popleft()
            figures, finite = report.read(), report.is_finite()
            is_sane = finite and self.progress.is_sane(next(iter(figures.values()), 0.0))
            if step - 1 == self.saved_step and self.saved_step > 0 and is_sane:
                self.progress.good_step = self.saved_step  # its weights gave this loss
                if self.folder:
                    self.folder.prune(self.progress)
            self.bad_steps = 0 if finite else self.bad_steps + 1
            if not finite:
                self.skipped(step)
            elif step % self.recipe.logger.print_freq == 0:
                self.step_log.write(step, self.epoch, rates, seconds, figures)

    def skipped(self, step: int) -> None:
        self.log.warning(f"Step {step} was skipped: its loss or gradient is not finite")
        if self.bad_steps >= min(self.recipe.train.max_bad_steps, self.recipe.train.total_iter):
            advice = "lower lr"
            if good := self.progress.good_step:
                advice += f", and go on from {self.run.states / f'{good}.state'} under another name"
            raise UserError(f"{self.bad_steps} steps in a row were not finite; {advice}")

    def save(self) -> None:
        self.read_reports()
        if self.step == self.saved_step:
            return
        self.progress.samples = self.samples
        if self.folder:
            self.folder.save(self.model, self.epoch, self.progress)
            self.log.info(f"Saved step {self.step}")
        resume.save_pool(self.model, self.step)
        self.saved_step = self.step

    def validate_if_due(self) -> None:
        if self.step % self.recipe.val.val_freq == 0:
            self.validate()

    def validate(self) -> bool:
        """Returns False if a signal cut it short."""
        self.read_reports()
        for dataset in self.val_sets:
            scores = validate(self.model, dataset, self.step, self.board, self.is_told_to_stop)
            if scores is None:
                return False
            if scores and self.step and self.folder and dataset is self.val_sets[0]:
                self.folder.keep_if_best(
                    self.model, self.step, dataset, next(iter(scores.values()))
                )
        return True
