"""The GPU checks and the main figures, within 8 minutes. Needs torch, triton, einops, spandrel.

The jobs are in order of importance, and any that is still running at the deadline is ended.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time

import torch

DEADLINE = 470  # seconds
BENCHMARK = ["benchmarks.network", "--no-basicsr"]
JOBS = [
    ["benchmarks.check"],
    [*BENCHMARK, "--no-compile", "--sizes", "640x480", "--batches", "4"],
    ["benchmarks.check", "--opt-in"],
    [*BENCHMARK, "--sizes", "--batches", "4"],
    [*BENCHMARK, "--no-compile", "--sizes", "1920x1080", "--batches", "32"],
]


def main() -> int:
    if not torch.cuda.is_available():
        print("error: there is no CUDA device", file=sys.stderr)
        return 1
    end, failed = time.monotonic() + DEADLINE, False
    for job in JOBS:
        print(f"\n$ python -m {' '.join(job)}", flush=True)
        process = subprocess.Popen([sys.executable, "-u", "-m", *job], start_new_session=True)
        try:
            failed |= bool(process.wait(end - time.monotonic()))
        except subprocess.TimeoutExpired:
            print("Out of time. Run the command above by itself for the rest.")
            return int(failed or job is JOBS[0])
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
