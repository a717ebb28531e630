"""BasicSR's loggers, set up for one run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from basicsr.utils import get_root_logger, get_time_str, init_tb_logger, init_wandb_logger
from tqdm.contrib.logging import logging_redirect_tqdm

from .. import __version__
from ..errors import require_extra
from ..files import atomic_write
from ..option_file import Options


@contextmanager
def log_to_file(opt: Options, warnings: list[str]) -> Iterator[None]:
    """Log to the terminal, above any progress bar, and to a new file in the run's folder."""
    logger = get_root_logger()
    if opt["rank"]:
        logger.setLevel(logging.ERROR)
        yield
        return
    kind = "train" if opt["is_train"] else "test"
    name = f"{kind}_{Path(opt['name']).name}_{get_time_str()}"
    with atomic_write(Path(opt["path"]["log"], f"{name}.yml")) as file:
        yaml.safe_dump(opt, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
    handler = logging.FileHandler(Path(opt["path"]["log"], f"{name}.log"), encoding="utf-8")
    handler.setFormatter(logger.handlers[0].formatter)
    logger.setLevel(logging.INFO)
    with logging_redirect_tqdm([logger]):
        logger.addHandler(handler)
        logger.info(
            f"haat {__version__}, torch {torch.__version__}; writing to {opt['path']['log']}"
        )
        for warning in warnings:
            logger.warning(warning)
        try:
            yield
        finally:
            handler.close()


@contextmanager
def tensorboard(opt: Options) -> Iterator[Any]:
    """The TensorBoard writer, or None where it is off."""
    if opt["rank"] or opt["debug"] or not opt["logger"]["use_tb_logger"]:
        yield None
        return
    if opt["logger"].get("wandb", {}).get("project"):
        require_extra("wandb")
        init_wandb_logger(opt)
    with init_tb_logger(os.path.join(opt["root_path"], "tb_logger", opt["name"])) as board:
        yield board
