"""Standard output."""

import os
import sys


def show(text: str) -> None:
    """Print for a reader who may leave early, as `head` does. The work then goes on unread."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
