"""`basicsr test`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from basicsr.utils import set_random_seed
from basicsr.utils.misc import mkdir_and_rename

from ..checkpoint.files import locate
from ..errors import UserError
from . import logs, ranks
from .dataset import make_dataset
from .model import make_model
from .options import load_options
from .validation import validate


def test(args: Namespace, root: Path) -> dict[str, dict[str, float] | None]:
    """Score the weights on each data set, and return the figures by its name."""
    opt, notes = load_options(args, training=False, root=root)
    if not (weights := opt["path"].get("pretrain_network_g")):
        raise UserError(f"{args.opt}: path:pretrain_network_g must name the weights to test")
    locate(weights)
    with ranks.joined(opt, args.launcher):
        pictures = opt["path"]["visualization"]  # those of an earlier test are moved aside
        ranks.from_first(lambda: any(Path(pictures).glob("*")) and mkdir_and_rename(pictures))
        with logs.log_to_file(opt, notes):
            set_random_seed(opt.get("manual_seed", 0))
            datasets = [make_dataset(settings) for settings in opt["datasets"].values()]
            model = make_model(opt)
            return {dataset.opt["name"]: validate(model, dataset, None) for dataset in datasets}
