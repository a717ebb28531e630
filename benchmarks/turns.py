"""Jobs for a GPU, each in a process of its own. They compile together, and are timed in turn."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch

from .common import peak_bytes, timed

_prepared: list[Callable[[], object]] = []  # in a job's process


class Turn:
    """Starts to prepare `make_call(*arguments)` at once. With `warm_up`, it is also called."""

    def __init__(self, make_call: Callable, *arguments: Any, warm_up: bool) -> None:
        self.job, self.is_late = (make_call, arguments, warm_up), False
        self.start()

    def start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self.pool.submit(_prepare, *self.job)

    def end(self) -> None:
        for process in (self.pool._processes or {}).values():
            process.kill()
        self.pool.shutdown()

    def take(self) -> dict:
        """The figures, or a `problem`."""
        if self.is_late:
            return {"problem": "out of time"}
        try:
            if isinstance(self.ready.exception(), torch.OutOfMemoryError):  # among the others
                self.end()
                self.start()
            return {"first": self.ready.result()} | self.pool.submit(_measure).result()
        except torch.OutOfMemoryError:
            return {"problem": "out of memory"}
        except Exception as error:  # the other jobs still count
            traceback.print_exception(error)
            return {"problem": "FAILED"}
        finally:
            self.end()


def await_quiet(turns: Sequence[Turn], deadline: float) -> None:
    """Wait until nothing compiles. What still does at the deadline is ended."""
    wait([turn.ready for turn in turns], max(deadline - time.monotonic(), 0))
    for turn in turns:
        turn.is_late = not turn.ready.done()
        if turn.is_late:
            turn.end()


def _prepare(make_call: Callable, arguments: Sequence[Any], warm_up: bool) -> float:
    began, call = time.perf_counter(), make_call(*arguments)
    _prepared.append(call)
    for _ in range(3 if warm_up else 0):  # a CUDA graph is replayed from the third call on
        call()
    torch.cuda.empty_cache()
    return time.perf_counter() - began


def _measure() -> dict:
    _, seconds = timed(_prepared[0], patience=1)
    return {"seconds": seconds, "bytes": peak_bytes("cuda")}
