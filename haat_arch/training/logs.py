"""A run's log file, its lines about steps, and TensorBoard. A full disk ends none of them."""

from __future__ import annotations

import datetime
import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from basicsr.utils import get_root_logger, get_time_str, init_tb_logger, init_wandb_logger
from tqdm.contrib.logging import logging_redirect_tqdm

from .. import __version__
from ..errors import require_extra
from ..files import atomic_write
from .run import Run


class LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The terminal has the line, and the next save will report the disk."""
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


@contextmanager
def log_to_file(run: Run, warnings: Sequence[str] = ()) -> Iterator[None]:
    """Log to the terminal, above any progress bar, and to a new file in the run's folder."""
    logger = get_root_logger()
    if run.world.rank:
        logger.setLevel(logging.ERROR)
        yield
        return
    name = f"{'train' if run.training else 'test'}_{Path(run.name).name}_{get_time_str()}"
    with atomic_write(run.folder / f"{name}.yml") as file:
        yaml.safe_dump(
            run.option_file(), file, encoding="utf-8", allow_unicode=True, sort_keys=False
        )
    handler = LogFile(run.folder / f"{name}.log", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logger.handlers[0].formatter)
    logger.setLevel(logging.INFO)
    with logging_redirect_tqdm([logger]):
        logger.addHandler(handler)
        logger.info(f"haat {__version__}, torch {torch.__version__}; writing to {run.folder}")
        for note in run.recipe.notes:
            logger.info(note)
        for warning in *run.recipe.warnings, *warnings:
            logger.warning(warning)
        try:
            yield
        finally:
            with suppress(OSError):
                handler.close()


class Board:
    """TensorBoard, or nothing where it is off or can no longer write."""

    def __init__(self, writer: Any = None) -> None:
        self.writer = writer

    def add_scalar(self, tag: str, value: float, step: int | None) -> None:
        self._call("add_scalar", tag, value, step)

    def add_image(self, tag: str, rgb: np.ndarray, step: int | None) -> None:
        self._call("add_image", tag, rgb, step, dataformats="HWC")

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> None:
        if self.writer is not None:
            try:
                getattr(self.writer, method)(*arguments, **keywords)
            except OSError as error:
                self.writer = None
                get_root_logger().warning(f"TensorBoard gets no more: {error}")


@contextmanager
def tensorboard(run: Run) -> Iterator[Board]:
    settings, report_thread = run.recipe.logger, threading.excepthook
    if run.world.rank or not settings.use_tb_logger:
        yield Board()
        return
    if settings.wandb and settings.wandb.get("project"):
        require_extra("wandb")
        init_wandb_logger(run.model_options())

    def unless_the_disk_failed(failure: Any) -> None:  # the writer's next call raises that again
        if not issubclass(failure.exc_type, OSError):
            report_thread(failure)

    threading.excepthook = unless_the_disk_failed
    board = Board(init_tb_logger(str(run.root / "tb_logger" / run.name)))
    try:
        yield board
    finally:
        board.close()
        threading.excepthook = report_thread


class StepLog:
    """Lines in the form that BasicSR's have, for the scripts that read them."""

    def __init__(self, run: Run, first_step: int, board: Board) -> None:
        self.run, self.first_step, self.board, self.began = run, first_step, board, time.time()

    def note_end_of(self, step: int) -> None:
        """The first step compiles and warms up, so the pace is taken from its end."""
        if step == self.first_step:
            self.began = time.time()

    def write(
        self,
        step: int,
        epoch: int,
        rates: Sequence[float],
        seconds: tuple[float, float],
        figures: Mapping[str, float],
    ) -> None:
        """`seconds` are those of the whole step, and of its wait for data."""
        timed = step - self.first_step
        each = (time.time() - self.began) / timed if timed else seconds[0]
        eta = datetime.timedelta(seconds=int(each * (self.run.recipe.train.total_iter - step)))
        shown_rates = "".join(f"{rate:.3e}," for rate in rates)
        get_root_logger().info(
            f"[{self.run.name[:5]}..][epoch:{epoch:3d}, iter:{step:8,d}, lr:({shown_rates})] "
            f"[eta: {eta}, time (data): {seconds[0]:.3f} ({seconds[1]:.3f})] "
            + "".join(f"{name}: {value:.4e} " for name, value in figures.items())
        )
        for name, value in figures.items():
            self.board.add_scalar(f"losses/{name}" if name.startswith("l_") else name, value, step)
