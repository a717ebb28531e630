"""Jobs for a GPU, each in a process of its own. They compile together, and are timed in turn."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch

from .common import peak_bytes, timed

_prepared: list[Callable[[], object]] = []  # in a job's process


class Turn:
    """Starts to prepare `make_call(*arguments)` at once. With `warm_up`, it is also called."""

    def __init__(self, make_call: Callable, *arguments: Any, warm_up: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pool = ProcessPoolExecutor(1, context)
        self.ready = self.pool.submit(_prepare, make_call, arguments, warm_up)

    def take(self) -> dict:
        """The figures, or a `problem`."""
        try:
            if not self.ready.done():
                return {"problem": "out of time"}
            first = self.ready.result()
            return {"first": first} | self.pool.submit(_measure).result()
        except torch.OutOfMemoryError:
            return {"problem": "out of memory"}
        except Exception as error:  # the other jobs still count
            return {"problem": f"FAILED: {error!r:.300}"}
        finally:
            self.end()

    def end(self) -> None:
        for process in (self.pool._processes or {}).values():
            process.kill()
        self.pool.shutdown()


def await_quiet(turns: Sequence[Turn], deadline: float) -> None:
    """Wait until nothing compiles. What still does at the deadline is ended."""
    wait([turn.ready for turn in turns], max(deadline - time.monotonic(), 0))
    for turn in turns:
        if not turn.ready.done():
            turn.end()
            turn.ready = type(turn.ready)()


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
