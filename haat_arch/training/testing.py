"""`basicsr test`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from basicsr.utils import get_root_logger, set_random_seed
from basicsr.utils.misc import mkdir_and_rename

from .. import kernels
from ..checkpoint.files import locate
from ..errors import UserError
from . import logs, ranks
from .dataset import make_datasets
from .model import make_model
from .recipe import read_recipe
from .run import Run
from .validation import validate


def test(args: Namespace, root: Path) -> None:
    recipe = read_recipe(args.opt, args.force_yml, training=False, debug=args.debug)
    if not recipe.path.pretrain_network_g:
        raise UserError(f"{args.opt}: path:pretrain_network_g must name the weights to test")
    locate(recipe.path.pretrain_network_g)
    with ranks.joined(recipe, args.launcher, training=False) as world:
        run = Run(recipe, False, root, world, recipe.general.manual_seed or 0)
        world.from_first(lambda: _move_aside(run.pictures))
        with logs.log_to_file(run):
            set_random_seed(run.seed)
            datasets, model = make_datasets(run), make_model(run)
            if recipe.train.triton:
                kernels.enable(model.net_g)
            get_root_logger().info(f"Testing on {run.device}")
            for dataset in datasets.values():
                validate(model, dataset, None, logs.Board())


def _move_aside(pictures: Path) -> None:
    if any(pictures.glob("*")):
        mkdir_and_rename(str(pictures))
