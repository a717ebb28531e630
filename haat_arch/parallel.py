"""Work ahead on threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from .errors import UserError


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def attempt[Result](function: Callable[..., Result], *arguments: object) -> Result | UserError:
    try:
        return function(*arguments)
    except UserError as error:
        return UserError(*error.args)  # without the traceback, which holds on to pixels


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result | UserError, None, None]:
    """Yield `function(item)` for each item, or the UserError that it raised."""
    pool = ThreadPoolExecutor(workers)
    try:
        pending: deque[Future[Result | UserError]] = deque()
        for item in items:
            pending.append(pool.submit(attempt, function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, nothing new begins
