"""Each command imports what it needs when it runs."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..inference.networks import Model


def train(args: Namespace) -> None:
    from ..training.loop import train

    train(args, Path())


def test(args: Namespace) -> None:
    from ..training.testing import test

    test(args, Path())


def prepare(args: Namespace) -> None:
    from ..data.prepare import prepare_test, prepare_train

    if args.kind == "train":
        layout = args.patch, args.stride, args.folders
        prepare_train(args.sources, args.out, args.scale, *layout, args.overwrite)
    else:
        prepare_test(args.source, args.out, args.scale, args.overwrite)


def upscale(args: Namespace) -> None:
    from ..devices import keep_freed_memory, pick_device
    from ..inference.arrays import Upscaler
    from ..inference.batch import plan, upscale_files

    keep_freed_memory()
    jobs = plan(args.inputs, args.out, args.format)
    net = None if args.model is None else _model(args).open()
    upscaler = Upscaler(net, args.scale, args.tile, pick_device(args.device), args.precision)
    upscale_files(jobs, upscaler, args.overwrite)


def evaluate(args: Namespace) -> None:
    from ..devices import pick_device
    from ..inference.arrays import Upscaler
    from ..inference.evaluate import evaluate
    from ..inference.report import as_json, as_tables

    upscaler, scale, label = None, args.scale or 4, Path(args.model).name
    if args.model != "bicubic":
        overrides = {"grid_region": args.grid_region} if args.grid_region else {}
        net = _model(args).open(**overrides).to(pick_device(args.device))
        upscaler = Upscaler(net, args.scale, args.tile, None, args.precision, args.self_ensemble)
        scale, label = net.upscale, label + " (self-ensemble)" * args.self_ensemble
    results = evaluate(upscaler, label, args.folders, scale, args.save, args.sheet, args.overwrite)
    print((as_json if args.json else as_tables)(results, args.per_image))


def convert(args: Namespace) -> None:
    from ..inference.convert import convert

    convert(_model(args), args.out, args.scale, args.add_hgab, args.overwrite)


def info(args: Namespace) -> None:
    from ..inference.info import describe

    print(describe(_model(args), args.size))


def init(args: Namespace) -> None:
    from ..scaffold import copy_templates

    copy_templates(args.folder)


def demo(args: Namespace) -> None:
    from ..demo import run_demo

    run_demo(args.folder, args.steps)


def _model(args: Namespace) -> Model:
    from ..inference.networks import Model

    return Model(args.model, args.opt, imported=bool(args.imports))
