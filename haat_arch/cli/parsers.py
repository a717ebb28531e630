"""The arguments of each command. Nothing heavy is imported here, so that --help is instant."""

from __future__ import annotations

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from .. import __version__

MODEL = "a checkpoint, or photo-x2, photo-x4, tiny-x2, tiny-x3 or tiny-x4"
SCALES = (1, 2, 3, 4, 8)


def basicsr_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="basicsr", description="Train and test BasicSR recipes.")
    _add_basicsr(parser.add_subparsers(dest="command", required=True))
    return parser


def haat_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="haat", description="Super-resolution with HAAT.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_upscale(commands)
    _add_evaluate(commands)
    _add_lam(commands)
    _add_prepare(commands)
    _add_basicsr(commands)

    add = _command(commands, "convert", "write a checkpoint as .pth, .safetensors or .onnx")
    add("model", metavar="IN", help=MODEL)
    add("out", metavar="OUT", type=Path)
    add("--scale", type=int, choices=SCALES, help="a starting point for training at this scale")
    add("--add-hgab", action="store_true", help="add identity HGABs to a DRCT")
    _add_network(add)
    _add_overwrite(add)

    add = _command(commands, "info", "show a network's settings, parameters, MACs and FLOPs")
    add("model", metavar="MODEL", help=f"{MODEL}, or an option file")
    add("--size", type=_size, default=(64, 64), metavar="WxH", help="of the input (64x64)")
    _add_network(add)

    _command(commands, "install-basicsr", "install BasicSR, which pip alone cannot build")

    add = _command(commands, "init", "write options/ and datasets/ into a folder")
    add("folder", metavar="DIR", type=Path, nargs="?", default=Path())

    add = _command(commands, "demo", "make data, train, score and draw a picture, from nothing")
    add("folder", metavar="DIR", type=Path, nargs="?", default=Path("demo"))
    add("--steps", type=_positive, help="training steps (400)")
    return parser


def _command(commands: Any, name: str, summary: str) -> Any:
    return commands.add_parser(name, help=summary, description=summary).add_argument


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    sides = [_positive(side) for side in text.lower().split("x", 1)]
    if max(sides) > 2**15:
        raise ArgumentTypeError(f"a side may be at most {2**15}, got {text!r}")
    return sides[0], sides[-1]


def _number(text: str) -> float:
    try:
        number = float(text.lower().removeprefix("x"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ArgumentTypeError(f"must be a positive number, got {text!r}")
    return number


def _reductions(text: str) -> Path | str:
    return text if text == "bicubic" else Path(text)


def _add_lr(add: Any) -> None:
    summary = "the LR images, or 'bicubic' for new ones (those beside the HR folder, if any)"
    add("--lr", type=_reductions, metavar="DIR", help=summary)


def _add_peak(add: Any) -> None:
    add("--peak", type=_number, help="white in data of over 8 bits, such as 4095 (from the data)")


def _add_against(add: Any) -> None:
    add("--against", nargs="+", action="extend", default=[], metavar="MODEL", help="its rivals")


def _add_import(add: Any) -> None:
    summary = "a file or module that registers a network"
    add("--import", dest="imports", action="append", default=[], metavar="FILE", help=summary)


def _add_network(add: Any) -> None:
    _add_import(add)
    add("--opt", "-opt", type=Path, metavar="FILE", help="build this recipe's network_g")


def _add_overwrite(add: Any) -> None:
    add("--overwrite", action="store_true", help="replace this command's earlier output")


def _add_device(add: Any, precision: str) -> None:
    add("--device", help="cpu, cuda, cuda:1, ... (a GPU if there is one)")
    add("--precision", choices=["auto", "fp32", "bf16"], default=precision, help=f"({precision})")
    add(
        "--tile",
        type=_positive,
        metavar="N",
        help="distance between tiles (from the size and the memory)",
    )


def _add_basicsr(commands: Any) -> None:
    for name, summary in ("train", "train from an option file"), ("test", "score weights by one"):
        add = _command(commands, name, summary)
        add("-opt", "--opt", type=Path, required=True, metavar="FILE", help="the option file")
        add("--launcher", choices=["none", "pytorch", "slurm"], default="none")
        add("--auto_resume", action="store_true", help="continue from the newest whole state")
        add("--debug", action="store_true", help="log every step; save and validate every 8")
        add("--force_yml", nargs="+", action="extend", default=[], metavar="KEY:KEY=VALUE")
        add("--local_rank", "--local-rank", help=SUPPRESS)  # LOCAL_RANK says the same
        _add_import(add)


def _add_upscale(commands: Any) -> None:
    add = _command(commands, "upscale", "enlarge pictures")
    add("inputs", metavar="INPUT", type=Path, nargs="+", help="pictures and folders")
    add("-o", "--out", help="a folder, or a file name for one picture (upscaled/)")
    add("--model", help=f"{MODEL} (photo-x4; photo-x2 up to --scale 2)")
    add("--scale", type=_number, help="any factor above 1 (the model's)")
    _add_peak(add)
    add(
        "--format",
        choices=["png", "tiff", "webp", "jpg", "bmp"],
        help="in a folder (png, or tiff for what that cannot hold)",
    )
    _add_network(add)
    _add_device(add, "auto")
    _add_overwrite(add)


def _add_evaluate(commands: Any) -> None:
    summary = "score models by PSNR and SSIM"
    parser = commands.add_parser("evaluate", help=summary, description=summary)
    add, add_form = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("model", metavar="MODEL", help=f"{MODEL}, or bicubic")
    add("folders", metavar="DIR", type=Path, nargs="+", help="HR images, or a data set")
    _add_against(add)
    _add_lr(add)
    _add_peak(add)
    add("--scale", type=int, choices=SCALES, help="the model's; 4 for bicubic")
    add_form("--json", action="store_true", help="print JSON instead of text")
    add_form("--table", choices=["markdown", "csv", "latex"], help="print a paper's table instead")
    add("--per-image", action="store_true", help="add a row for each image")
    add("--self-ensemble", action="store_true", help="average over 8 flips and turns")
    add("--grid-region", type=_positive, metavar="N", help="side of Grid-MSA's regions")
    add("--save", type=Path, metavar="DIR", help="write the outputs here")
    add("--sheet", type=Path, metavar="FILE", help="write a comparison of zoomed crops")
    _add_network(add)
    _add_device(add, "fp32")
    _add_overwrite(add)


def _add_lam(commands: Any) -> None:
    add = _command(commands, "lam", "draw which input pixels a patch of the output draws on")
    add("model", metavar="MODEL", help=MODEL)
    add("image", metavar="IMAGE", type=Path, help="an HR image, which is reduced first")
    add("--at", type=int, nargs=2, required=True, metavar=("X", "Y"), help="the patch's centre")
    add("-o", "--out", type=Path, required=True, metavar="FILE")
    _add_against(add)
    add("--patch", type=_positive, default=16, metavar="N", help="side of the patch (16)")
    add("--size", type=_positive, default=256, metavar="N", help="side of its surroundings (256)")
    add("--steps", type=_positive, default=50, metavar="N", help="from blurred to sharp (50)")
    add("--device", help="cpu, cuda, cuda:1, ... (a GPU if there is one)")
    _add_network(add)
    _add_overwrite(add)


def _add_prepare(commands: Any) -> None:
    parser = commands.add_parser("prepare", help="make training or test data from HR images")
    kinds = parser.add_subparsers(dest="kind", required=True)
    train = _command(kinds, "train", "aligned HR and LR sub-images")
    train("sources", metavar="SRC", type=Path, nargs="+", help="folders of HR images")
    train("--patch", type=_positive, default=480, help="side of an HR sub-image (480)")
    train("--stride", type=_positive, help="distance between sub-images (half a side)")
    train("--folders", action="store_true", help="folders of PNG files instead of LMDBs")
    test = _command(kinds, "test", "benchmark pairs")
    test("source", metavar="SRC", type=Path, help="a folder of HR images")
    for add in train, test:
        add("--out", type=Path, required=True, metavar="DIR")
        add("--scale", type=int, nargs="+", choices=SCALES, default=[2, 3, 4])
        add("--keep-alpha", action="store_true", help="store transparency as one more channel")
        _add_lr(add)
        _add_overwrite(add)
