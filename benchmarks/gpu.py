"""The GPU checks and the main figures, within 8 minutes. Needs torch, triton, einops, spandrel."""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import time

import torch

from .common import isolated
from .network import compare, introduce, make_call, matrix_rates, our_flops, variants
from .turns import Turn, await_quiet


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="*", default=["640x480"], metavar="WxH")
    add("--batches", nargs="*", type=int, default=[4])
    add("--patience", type=float, default=330, help="seconds for compiling and for the checks")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("error: there is no CUDA device", file=sys.stderr)
        return 1

    deadline = time.monotonic() + args.patience
    command = [sys.executable, "-u", "-m", "benchmarks.check"]
    checks = [subprocess.Popen(command + more) for more in ([], ["--opt-in"])]
    jobs, flops = {}, {}
    for size in args.sizes:
        width, height = map(int, size.split("x"))
        jobs[size] = start((1, height, width), training=False)
        flops[size] = our_flops(height, width)
    for batch in args.batches:
        jobs[job := f"step, batch {batch}"] = start((batch, 64, 64), training=True)
        flops[job] = 3 * batch * our_flops(64, 64)

    await_quiet([turn for turns in jobs.values() for turn in turns.values()], deadline)
    for check in checks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            check.wait(deadline - time.monotonic())
        check.kill()
    failed = any([check.wait() for check in checks])

    introduce("cuda", rates := isolated(matrix_rates, "cuda"))
    for job, turns in jobs.items():
        results = {label: turn.take() for label, turn in turns.items()}
        compare(job, results, flops[job], rates)
        failed |= any(got.get("problem") == "FAILED" for got in results.values())
    return int(failed)


def start(shape: tuple[int, int, int], training: bool) -> dict[str, Turn]:
    return {
        str(variant): Turn(make_call, variant, "cuda", shape, training, warm_up=variant.compiled)
        for variant in variants("cuda", compiled=True, training=training)
    }


if __name__ == "__main__":
    sys.exit(main())
