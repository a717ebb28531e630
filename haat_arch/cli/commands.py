"""Each command imports what it needs when it runs."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import show
from ..errors import UserError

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

    shared = {"overwrite": args.overwrite, "lr": args.lr, "keep_alpha": args.keep_alpha}
    if args.kind == "train":
        layout = args.patch, args.stride, args.folders
        prepare_train(args.sources, args.out, args.scale, *layout, **shared)
    else:
        prepare_test(args.source, args.out, args.scale, **shared)


def upscale(args: Namespace) -> None:
    from ..devices import keep_freed_memory, pick_device
    from ..inference.arrays import default_model
    from ..inference.batch import Batch
    from ..inference.jobs import plan
    from ..inference.upscaler import Upscaler

    keep_freed_memory()
    jobs = plan(args.inputs, args.out, args.format)
    args.model = args.model or default_model(args.scale)
    net = _model(args).open().to(pick_device(args.device))
    Batch(Upscaler(net, args.tile, args.precision), args.scale, args.peak, args.overwrite).run(jobs)


def evaluate(args: Namespace) -> None:
    from ..devices import keep_freed_memory
    from ..inference.evaluate import Entrant, Evaluation
    from ..inference.info import Cost
    from ..inference.report import as_json, as_text
    from ..inference.tables import as_table
    from ..inference.upscaler import Upscaler

    keep_freed_memory()
    overrides = {"grid_region": args.grid_region} if args.grid_region else {}
    entrants, nets = [], {}
    for label, net in _networks(args, **overrides).items():
        if net is None:
            entrants.append(Entrant(label))
        else:
            label = f"{label} (self-ensemble)" if args.self_ensemble else label
            upscaler = Upscaler(net, args.tile, args.precision, args.self_ensemble, whole=True)
            entrants.append(Entrant(label, upscaler))
            nets[label] = net
    scale = args.scale or next((net.upscale for net in nets.values()), 4)
    outputs = {"save": args.save, "sheet": args.sheet, "overwrite": args.overwrite}
    results = Evaluation(entrants, scale, args.lr, args.peak, **outputs).run(args.folders)
    if args.table:
        costs = {label: Cost.of(net, 1280 // scale, 720 // scale) for label, net in nets.items()}
        show(as_table(results, costs, args.table))
    else:
        show((as_json if args.json else as_text)(results, args.per_image))


def lam(args: Namespace) -> None:
    from ..devices import keep_freed_memory
    from ..inference.attribution import draw_maps
    from ..inference.report import printable

    keep_freed_memory()
    nets = _networks(args)
    if None in nets.values():
        raise UserError("haat lam needs networks; bicubic is none")
    how = {"size": args.size, "patch_side": args.patch, "steps": args.steps}
    indices = draw_maps(nets, args.image, tuple(args.at), args.out, overwrite=args.overwrite, **how)
    for label, index in indices.items():
        show(f"{printable(label)}: diffusion index {index:.2f}")
    show(f"Wrote {args.out}")


def convert(args: Namespace) -> None:
    from ..inference.convert import convert

    convert(_model(args), args.out, args.scale, args.add_hgab, args.overwrite)


def info(args: Namespace) -> None:
    from ..inference.info import describe

    show(describe(_model(args), *args.size))


def install_basicsr(args: Namespace) -> None:
    from .. import basicsr_installer

    basicsr_installer.install_basicsr()


def init(args: Namespace) -> None:
    from ..scaffold import copy_templates

    copy_templates(args.folder)


def demo(args: Namespace) -> None:
    from ..demo import run_demo

    run_demo(args.folder, args.steps)


def _model(args: Namespace) -> Model:
    from ..inference.networks import Model

    return Model(args.model, args.opt, imported=bool(args.imports))


def _networks(args: Namespace, **overrides: Any) -> dict[str, Any]:
    """The model and those of --against, by label and on their device. None stands for bicubic."""
    from ..devices import pick_device
    from ..inference.evaluate import BICUBIC, labels_of
    from ..inference.networks import Model

    rivals = [name for name in dict.fromkeys(args.against) if name != BICUBIC]
    own, *others = labels_of([args.model, *rivals])
    nets = {own: None if args.model == BICUBIC else _model(args).open(**overrides)}
    nets |= {label: Model(name).open() for label, name in zip(others, rivals, strict=True)}
    device = pick_device(args.device)
    return {label: None if net is None else net.to(device) for label, net in nets.items()}
