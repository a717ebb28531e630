"""The shipped option files: they run, and they stay in step with each other."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from haat_arch import HAAT
from haat_arch.checkpoint.files import BUNDLED
from haat_arch.data.prepare import prepare_test, prepare_train
from haat_arch.errors import UserError
from haat_arch.option_file import read_options
from haat_arch.training.model import make_model
from haat_arch.training.ranks import World
from haat_arch.training.recipe import read_recipe
from haat_arch.training.run import Batch, Run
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
    for name in "DF2K", "mixed", "photo":
        prepare_train([root / "photos"], root / name)
    for name in "Set5", "Set14", "Urban100", "held":
        prepare_test(root / "photos", root / name)
    return root


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs(haat, datasets, name):
    shutil.copytree(datasets, "datasets")  # a process can open an LMDB only once
    opt, command = options(name), name.split("_")[0]
    start = opt["path"]["pretrain_network_g"]
    if start and start not in BUNDLED:
        Path(start).parent.mkdir(parents=True)
        source = options(start.split("/")[1]) if "DRCT" not in start else None
        settings = source and {k: v for k, v in source["network_g"].items() if k != "type"}
        net = HAAT(**settings | REDUCED) if source else small_drct(4, groups=1)
        torch.save({"params_ema": net.state_dict()}, start)
    reduced = {} if start in BUNDLED else REDUCED
    overrides = [f"network_g:{key}={value}" for key, value in reduced.items()]
    if command == "train":
        overrides += ["train:total_iter=2", "logger:print_freq=1", "datasets:train:gt_size=24"]
        overrides.append("train:batch=4")
    if "Real" in name:
        overrides += ["gt_size=32", "queue_size=2", "datasets:train:batch_size_per_gpu=1"]
        overrides += ["train:batch=2", "datasets:train:num_worker_per_gpu=1"]
        overrides += ["train:perceptual_opt=~"]  # VGG19 is a download
    haat(command, "-opt", ROOT / "options" / f"{name}.yml", "--force_yml", *overrides)
    text = log(name, "experiments" if command == "train" else "results")
    assert len(figures(text, "l_(?:g_)?pix")) == 2 * (command == "train")
    if command == "test":
        assert "Validation Urban100" in text and "Manga109: left out" in text
    assert (figures(text, "psnr_y") or "Real" in name) and "WARNING" not in text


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
TINY_FINE_TUNED = {"pretrain_network_g", "total_iter", "periods", "lr"}
LONG = {"manual_seed", "batch", "weight_decay", "eta_min", "save_checkpoint_freq"}
LARGE = {"manual_seed", "gt_size", "shuffle_channels", "batch", "batch_size_per_gpu", "eta_min"}
LARGE |= {"ema_decay", "val_freq"}
DAMAGED = {"type", "dataroot_gt", "dataroot_lq", "damage", "repeat_edges"}
DAMAGED |= {"batch", "weight_decay"}
SHARES = {"clean", "other_filter", "no_antialiasing", "blur", "sharpen", "noise", "jpeg"}
LOSS = {"type", "eps"}
RMSE = LOSS | {"manual_seed", "ema_decay", "val_freq"}
SECOND_STAGE = {"manual_seed", "gt_size", "batch", "batch_size_per_gpu"}
PHOTO_X2 = TINY_FINE_TUNED | {"gt_size"}
ADVERSARIAL = {
    "model_type",
    "pretrain_network_g",
    "total_iter",
    "milestones",
    "loss_weight",
    "type",
}
ADVERSARIAL |= {"gt_usm", "l1_gt_usm", "percep_gt_usm", "gan_gt_usm", "gan_type", "vgg_type"}
ADVERSARIAL |= {"num_in_ch", "num_feat", "lr", "weight_decay", "betas"}
ADVERSARIAL |= {"conv1_2", "conv2_2", "conv3_4", "conv4_4", "conv5_4"}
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
    "train_Real_HAAT_GAN_SRx4": ("train_Real_HAAT_SRx4", ADVERSARIAL),
    "train_tiny_x4_long": ("train_tiny_x4", TINY_FINE_TUNED | LONG),
    "train_tiny_x4_large": ("train_tiny_x4_long", TINY_FINE_TUNED | LARGE),
    "train_tiny_x4_rmse": ("train_tiny_x4_large", TINY_FINE_TUNED | RMSE),
    "train_tiny_x2": ("train_tiny_x4", BY_SCALE | TINY_FINE_TUNED | LOSS | {"gt_size"}),
    "train_tiny_x2_large": ("train_tiny_x2", TINY_FINE_TUNED | SECOND_STAGE | {"weight_decay"}),
    "train_tiny_x3": ("train_tiny_x2", BY_SCALE | {"gt_size"}),
    "train_photo_x4": ("train_tiny_x4", TINY_FINE_TUNED | LOSS | DAMAGED | SHARES),
    "train_photo_x4_large": ("train_photo_x4", TINY_FINE_TUNED | SECOND_STAGE),
    "train_photo_x2": ("train_photo_x4", BY_SCALE - {"dataroot_lq"} | PHOTO_X2),
    "train_HAAT_SRx4_one_gpu": ("train_HAAT_SRx4", {"batch_size_per_gpu"}),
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


def test_the_papers_schedule(haat, datasets):
    os.symlink(datasets, "datasets")
    reduced = [f"network_g:{key}={value}" for key, value in REDUCED.items()]
    recipe = read_recipe(ROOT / "options/train_HAAT_SRx4.yml", reduced, training=True)
    run = Run(recipe, True, Path(), World(torch.device("cpu")))
    model, changes = make_model(run), {}
    model.optimizer_g.step()
    for step in range(1, recipe.train.total_iter + 1):
        model.update_learning_rate(step, recipe.train.warmup_iter)
        changes.setdefault(model.get_current_learning_rate()[0], step)
    assert changes == {2e-4: 1, 1e-4: 250_001, 5e-5: 400_001, 2.5e-5: 450_001, 1.25e-5: 475_001}
    assert (step, model.optimizer_g.defaults["betas"]) == (500_000, (0.9, 0.99))
    plans = [tuple(Batch.plan(recipe, gpus)) for gpus in (1, 2, 8, 16)]
    assert plans == [(4, 1, 8), (4, 2, 4), (4, 8, 1), (2, 16, 1)]
    with pytest.raises(UserError, match=r"Use 1 or 2 of them .* batch of 30 or 33"):
        Batch.plan(recipe, 3)
