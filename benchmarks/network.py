"""HAAT against spandrel's DRCT and HAT: inference and training, each in a process of its own.

Needs torch, einops and spandrel. Rows for OpenVINO and BasicSR are added where they are installed.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from haat_arch import haat_arch, kernels, tuning
from haat_arch.plugin import has_basicsr

from .common import (
    PEERS,
    compile_peer,
    fill_masks,
    header,
    isolated,
    machine,
    network,
    now,
    peak_bytes,
    row,
    timed,
)

SIZES = ["64x64", "192x128", "640x480"]


class Variant(NamedTuple):
    name: str
    bf16: bool = False  # a peer also gets its masks cached
    compiled: bool = False
    triton: bool = False
    cuda_graphs: bool = False
    openvino: bool = False

    def __str__(self) -> str:
        extras = [key for key, on in zip(self._fields[1:], self[1:], strict=True) if on]
        return ", ".join([self.name, *extras])


def variants(device: str, compiled: bool, training: bool) -> list[Variant]:
    """The first is the one that the others are compared with."""
    if device == "cpu":
        tuned = [Variant("HAAT", True), Variant("HAAT"), Variant("DRCT", True)]
        if training:  # the stock peers train through BasicSR
            return [variant for variant in tuned if variant.bf16]
        if compiled:
            tuned.append(Variant("DRCT", True, compiled=True))
        if compiled and importlib.util.find_spec("openvino"):
            tuned.append(Variant("DRCT", True, openvino=True))
        return [*tuned, *map(Variant, PEERS)]
    eager = [Variant("HAAT", True), Variant("HAAT", True, triton=True), Variant("DRCT", True)]
    tuned = [variant._replace(compiled=True) for variant in eager if compiled]
    tuned += [variant._replace(cuda_graphs=True) for variant in tuned if training]
    return [*eager, *tuned, Variant("HAT", True), Variant("DRCT")]


def measure(variant: Variant, device: str, shape: tuple[int, int, int], training: bool) -> dict:
    if device == "cpu" and (variant.bf16 or variant.name == "HAAT"):
        from haat_arch.devices import keep_freed_memory

        keep_freed_memory()  # as our commands do
    if variant.openvino:
        return measure_openvino(*network_and_input(variant, device, shape))
    first, seconds = timed(make_call(variant, device, shape, training), repeat=variant.compiled)
    return {"seconds": seconds, "first": first, "bytes": peak_bytes(device)}


def network_and_input(
    variant: Variant, device: str, shape: tuple[int, int, int]
) -> tuple[torch.nn.Module, torch.Tensor]:
    batch, height, width = shape
    net = network(variant.name, cache_masks=variant.bf16).to(device).eval()
    x = torch.rand(batch, 3, height, width, device=device)
    if variant.name in PEERS:  # they take only multiples of the window
        x = F.pad(x, (0, -width % 16, 0, -height % 16), "reflect")
    if variant.name == "DRCT" and variant.bf16:
        fill_masks(net, x.shape[2:])
    return net, x


def make_call(
    variant: Variant, device: str, shape: tuple[int, int, int], training: bool
) -> Callable[[], None]:
    """A forward pass, or a whole step of Adam on an L1 loss."""
    net, x = network_and_input(variant, device, shape)
    net.train(training)
    torch.backends.cudnn.benchmark = True
    if variant.triton:
        kernels.enable(net)
    if variant.name in PEERS and variant.compiled:
        compile_peer(net, variant.cuda_graphs)
    elif variant.compiled:
        tuning.compile_blocks(net, variant.cuda_graphs)
    if variant.name == "HAAT" and variant.bf16 and training:  # as the trainer does it
        tuning.use_bf16(net, x.device, cast_together=not variant.compiled)
    forward = torch.autocast(device, torch.bfloat16, enabled=variant.bf16)(net)
    optimizer = torch.optim.Adam(net.parameters(), 1e-5, fused=variant.bf16) if training else None

    def call() -> None:
        if optimizer:
            optimizer.zero_grad()
        with torch.set_grad_enabled(training):
            y = forward(x)
        if optimizer:
            (y.float() - 0.5).abs().mean().backward()
            optimizer.step()

    return call


def measure_openvino(net: torch.nn.Module, x: torch.Tensor) -> dict:
    """The whole network at a fixed size, in the precision that OpenVINO picks for the CPU."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports its use
    import openvino

    began = now()
    with torch.no_grad():
        model = openvino.convert_model(torch.export.export(net, (x,)), input=[list(x.shape)])
    request = openvino.compile_model(model, "CPU").create_infer_request()
    converting = now() - began
    first, seconds = timed(lambda: request.infer([x.numpy()]), repeat=True)
    return {"seconds": seconds, "first": converting + first, "bytes": peak_bytes("cpu")}


def matrix_rates(device: str) -> dict:
    """FLOP/s of a large product in each precision, by the faster of a CPU's two routes."""
    side = 8192 if device == "cuda" else 2048
    rates = {}
    for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
        x = torch.randn(1, side, side, device=device, dtype=dtype)
        product = functools.partial(F.linear, x, x[0])
        _, plain = timed(product, 1)
        with haat_arch.fast_linear(x):
            _, ours = timed(product, 1)
        rates[name] = 2 * side**3 / min(plain, ours)
    return rates


def our_flops(height: int, width: int) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        haat_arch.HAAT().eval()(torch.empty(1, 3, height, width))
    return counter.get_total_flops()


def compare(job: str, results: dict[str, dict], flops: int, rates: dict[str, float]) -> None:
    """Print rows, with ratios to the first, and the share of the matrix rate that HAAT reaches."""
    ours = next(iter(results.values()))
    for label, got in results.items():
        if "seconds" not in got or "seconds" not in ours:
            row(job, label, got.get("seconds", got.get("problem", "out of memory")), *[""] * 5)
            continue
        rate = rates["bf16" if "bf16" in label else "fp32"]
        share = f"{flops / rate / got['seconds']:.0%}" if label.startswith("HAAT") else ""
        figures = f"{got['seconds']:.3g}", f"{got['seconds'] / ours['seconds']:.2f}"
        memory = f"{got['bytes'] / 1e9:.2f}", f"{got['bytes'] / ours['bytes']:.1f}"
        is_compiled = "compiled" in label or "openvino" in label
        compiling = f"{got['first'] - got['seconds']:.0f}" if is_compiled else ""
        row(job, label, *figures, *memory, share, compiling)


def introduce(device: str, rates: dict[str, float]) -> None:
    print(machine(device))
    print("Matrix products:", ", ".join(f"{k} {v / 1e9:,.0f} GFLOP/s" for k, v in rates.items()))
    header("Job", "Network", "s", "x ours", "Peak GB", "x ours", "Of matrix rate", "Compile s")


def run(args: Namespace) -> dict[str, dict[str, dict]]:
    everything: dict[str, dict[str, dict]] = {}
    rates = isolated(matrix_rates, device := args.device)
    introduce(device, rates)
    for size in args.sizes:
        width, height = map(int, size.split("x"))
        everything[size] = results = {}
        for variant in variants(device, args.compile, training=False):
            is_lean = variant.name == "HAAT" or variant.compiled or variant.openvino
            if is_lean or width * height <= args.peer_pixels:
                results[str(variant)] = isolated(
                    measure, variant, device, (1, height, width), False
                )
        compare(size, results, our_flops(height, width), rates)

    for batch in args.batches:
        job = f"step, batch {batch}"
        everything[job] = {
            str(variant): isolated(measure, variant, device, (batch, 64, 64), True)
            for variant in variants(device, args.compile, training=True)
        }
        compare(job, everything[job], 3 * batch * our_flops(64, 64), rates)
        if args.basicsr and has_basicsr():
            from .steps import measure_steps

            everything[job := f"basicsr train, batch {batch}"] = results = {}
            for name in "HAAT", *PEERS:
                with tempfile.TemporaryDirectory() as folder:
                    results[name] = isolated(measure_steps, name, device, batch, Path(folder))
            compare(job, results, 3 * batch * our_flops(64, 64), rates)
    return everything


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add, gpu = parser.add_argument, torch.cuda.is_available()
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    add("--sizes", nargs="*", default=SIZES, metavar="WxH")
    add("--batches", nargs="*", type=int, default=[4, 16] if gpu else [1])
    add(
        "--peer-pixels",
        type=int,
        default=640 * 480 if gpu else 192 * 128,
        help="larger inputs run only HAAT and the compiled peers",
    )
    add("--no-compile", dest="compile", action="store_false", help="skip all compilers")
    add("--no-basicsr", dest="basicsr", action="store_false", help="skip steps through BasicSR")
    add("--json", type=Path)
    args = parser.parse_args()
    results = run(args)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
