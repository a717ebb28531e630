"""The shipped option files: they run, and they stay in step with each other."""

import os
from pathlib import Path

import pytest
import torch
import yaml

from haat_arch import HAAT
from haat_arch.data.prepare import prepare_test, prepare_train
from haat_arch.option_file import read_options
from tests.helpers import ROOT, photo, small_drct, write_rgb
from tests.training.runs import figures, log

RECIPES = sorted(path.stem for path in (ROOT / "options").glob("*.yml"))
REDUCED = {"embed_dim": 12, "num_groups": 1, "num_heads": 3, "window_size": 4, "growth": 5}
REDUCED |= {"squeeze_factor": 2}


def options(name):
    return read_options(ROOT / "options" / f"{name}.yml", [])


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    write_rgb(root / "photos" / "a.png", photo())
    for name in "DF2K", "small":
        prepare_train([root / "photos"], root / name)
    for name in "Set5", "Set14", "held":
        prepare_test(root / "photos", root / name)
    return root


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs(haat, datasets, name):
    os.symlink(datasets, "datasets")
    opt, command = options(name), name.split("_")[0]
    if start := opt["path"]["pretrain_network_g"]:
        Path(start).parent.mkdir(parents=True)
        source = options(start.split("/")[1]) if "DRCT" not in start else None
        settings = source and {k: v for k, v in source["network_g"].items() if k != "type"}
        net = HAAT(**settings | REDUCED) if source else small_drct(4, groups=1)
        torch.save({"params_ema": net.state_dict()}, start)
    overrides = [f"network_g:{key}={value}" for key, value in REDUCED.items()]
    if command == "train":
        overrides += ["train:total_iter=2", "logger:print_freq=1", "datasets:train:gt_size=24"]
    haat(command, "-opt", ROOT / "options" / f"{name}.yml", "--force_yml", *overrides)
    text = log(name, "experiments" if command == "train" else "results")
    assert len(figures(text, "l_pix")) == 2 * (command == "train")
    assert figures(text, "psnr_y") and "WARNING" not in text


@pytest.mark.parametrize("name", RECIPES)
def test_stock_basicsr_reads_the_same_values(name):
    assert yaml.safe_load((ROOT / "options" / f"{name}.yml").read_text()) == options(name)


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix: tree}
    return {k: v for key, sub in tree.items() for k, v in flat(sub, f"{prefix}:{key}").items()}


def differences(one, other):
    one, other = flat(options(one)), flat(options(other))
    return {key.split(":")[-1] for key in one | other if one.get(key) != other.get(key)} - {"name"}


BY_SCALE = {"scale", "upscale", "dataroot_gt", "dataroot_lq", "crop_border"}
FINE_TUNED = {"pretrain_network_g", "total_iter", "milestones", "lr"}
TINY_FINE_TUNED = {"gt_size", "pretrain_network_g", "total_iter", "periods", "lr"}
RELATIVES = {
    "train_HAAT_SRx2": ("train_HAAT_SRx4", BY_SCALE | {"gt_size"}),
    "train_HAAT_SRx3": ("train_HAAT_SRx4", BY_SCALE | {"gt_size"}),
    "test_HAAT_SRx2": ("test_HAAT_SRx4", BY_SCALE | {"pretrain_network_g"}),
    "test_HAAT_SRx3": ("test_HAAT_SRx4", BY_SCALE | {"pretrain_network_g"}),
    "train_HAAT_SRx3_from_x2": ("train_HAAT_SRx3", FINE_TUNED),
    "train_HAAT_SRx4_from_x2": ("train_HAAT_SRx4", FINE_TUNED),
    "train_HAAT_SRx4_from_DRCT": ("train_HAAT_SRx4", FINE_TUNED),
    "train_HAAT-L_SRx4": ("train_HAAT_SRx4", {"num_groups"}),
    "train_HAAT_SRx4_muon": ("train_HAAT_SRx4", {"type", "lr", "weight_decay", "betas"}),
    "train_tiny_x2": ("train_tiny_x4", BY_SCALE | TINY_FINE_TUNED),
    "train_tiny_x3": ("train_tiny_x4", BY_SCALE | TINY_FINE_TUNED),
    "train_HAAT_SRx4_one_gpu": ("train_HAAT_SRx4", {"accumulate", "batch_size_per_gpu"}),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_recipes_differ_only_where_they_should(name):
    base, keys = RELATIVES[name]
    assert differences(name, base) == keys


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_training_and_testing_agree(scale):
    train, test = options(f"train_HAAT_SRx{scale}"), options(f"test_HAAT_SRx{scale}")
    assert train["network_g"] == test["network_g"]
    assert train["val"]["metrics"] == test["val"]["metrics"]
    assert train["datasets"]["train"]["gt_size"] == 64 * scale
    assert [m["crop_border"] for m in test["val"]["metrics"].values()] == [scale] * 2 + [
        2 * scale
    ] * 2
