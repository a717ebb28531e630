"""A tiny recipe, and ways to look at what a run left."""

import re
from pathlib import Path

import torch
import yaml

from haat_arch.data.bicubic import shrink
from tests.helpers import SMALL, photo, write_rgb

METRIC = {"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True}


def write_pairs(folder, count, side=20, scale=2):
    for n in range(count):
        image = photo(side, side + 2 * scale, seed=n)
        write_rgb(folder / "hr" / f"{n}.png", image)
        write_rgb(folder / "lr" / f"{n}.png", shrink(image, scale))


def dataset(name):
    folders = {"dataroot_gt": f"{name}/hr", "dataroot_lq": f"{name}/lr"}
    return {"name": name, "type": "PairedImageDataset", **folders, "io_backend": {"type": "disk"}}


def write_recipe(path, /, **changes):
    sampling = {"gt_size": 16, "use_hflip": True, "use_rot": True, "batch_size_per_gpu": 4}
    options = {
        "name": "run",
        "model_type": "SRModel",
        "scale": 2,
        "num_gpu": 0,
        "manual_seed": 3,
        "datasets": {
            "train": {**dataset("train"), **sampling, "num_worker_per_gpu": 0},
            "val": dataset("val"),
        },
        "network_g": {"type": "HAAT", "upscale": 2, **SMALL, "num_groups": 2},
        "path": {"pretrain_network_g": None},
        "train": {
            "total_iter": 6,
            "ema_decay": 0.9,
            "optim_g": {"type": "Adam", "lr": 1e-3},
            "scheduler": {"type": "MultiStepLR", "milestones": [4], "gamma": 0.5},
            "pixel_opt": {"type": "L1Loss"},
        },
        "val": {"val_freq": 3, "save_img": False, "metrics": {"psnr": METRIC}},
        "logger": {"print_freq": 1, "save_checkpoint_freq": 3, "use_tb_logger": False},
    }
    Path(path).write_text(yaml.safe_dump(options | changes, sort_keys=False))
    return path


def write_test_recipe(weights, **changes):
    parts = {"datasets": {"test": dataset("val")}, "path": {"pretrain_network_g": weights}}
    return write_recipe("test.yml", **parts | changes)


def saved(name="run", step="latest", label="g"):
    contents = torch.load(f"experiments/{name}/models/net_{label}_{step}.pth")
    return contents if step == "best" else {k: v for k, v in contents.items() if "params" in k}


def state(name="run", step=6):
    return torch.load(f"experiments/{name}/training_states/{step}.state")


def log(name="run", kind="experiments"):
    return "".join(path.read_text() for path in sorted(Path(kind, name).glob("*.log")))


def figures(text, label):
    return [float(figure) for figure in re.findall(rf"{label}: (\S+)", text)]


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)
