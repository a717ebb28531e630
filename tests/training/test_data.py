import os
import random
from pathlib import Path

import pytest
import torch
from basicsr.data.paired_image_dataset import PairedImageDataset
from PIL import Image

from haat_arch.training.dataset import CheckedPairs
from haat_arch.training.stream import Stream
from tests.helpers import photo, write_rgb
from tests.training.runs import dataset, log, write_pairs

SAMPLING = {"scale": 2, "gt_size": 8, "use_hflip": True, "use_rot": True}


@pytest.mark.parametrize("phase", ["train", "val"])
@pytest.mark.parametrize("extra", [{}, {"color": "y"}, {"mean": [0.5] * 3, "std": [0.2] * 3}])
def test_samples_are_those_of_stock(phase, extra):
    write_pairs(Path("a"), 1)
    options = {**dataset("a"), **SAMPLING, "phase": phase, **extra}
    sets = CheckedPairs(options), PairedImageDataset(options)
    for seed in range(12):
        ours, stock = ((random.seed(seed), pairs[0])[1] for pairs in sets)
        assert torch.equal(ours["lq"], stock["lq"]) and torch.equal(ours["gt"], stock["gt"])


def test_each_epoch_is_a_new_permutation():
    order = Stream(range(7), seed=0, batch=21)[0].view(3, 7)
    assert order.sort().values.tolist() == [list(range(7))] * 3
    assert len({tuple(epoch) for epoch in order.tolist()}) == 3


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda: os.rename("train/lr", "elsewhere"), "train/lr"),
        (lambda: os.remove("train/lr/3.png"), "train/hr/3.png"),
        (lambda: os.remove("train/hr/3.png"), "train/lr/3.png"),
        (lambda: Path("train/hr/3.png").write_text("no picture"), "train/hr/3.png"),
        (lambda: write_rgb(Path("train/lr/3.png"), photo(5, 6)), "train/hr/3.png"),
        (lambda: os.truncate("val/hr/2.png", 200), "val/hr/2.png"),
    ],
)
def test_bad_data_is_named_before_the_first_step(train, spoil, named):
    spoil()
    train(fails=named)
    assert "l_pix" not in log()


def test_a_file_that_fails_later_is_named_and_the_run_is_saved(train):
    os.truncate("train/hr/3.png", 200)
    settings = "datasets:train:batch_size_per_gpu=1", "datasets:train:num_worker_per_gpu=1"
    train(*settings, "train:total_iter=7", "logger:save_checkpoint_freq=99", fails="hr/3.png")
    assert f"Saved step {log().count('l_pix')}" in log()


def test_strays_small_images_templates_and_rotation(train):
    for stray in "Thumbs.db", "._0.png", "notes.txt":
        Path("train/hr", stray).write_text("stray")
    write_pairs(Path("train"), 2, side=8)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(photo(24, 20)).save("train/hr/turned.v2.JPG", exif=exif)
    write_rgb(Path("train/lr/turned.v2.png"), photo(10, 12))
    for path in list(Path("train/lr").iterdir()):
        path.rename(path.with_stem(f"{path.stem}x2"))
    train("datasets:train:filename_tmpl={}x2")
    assert "6 pairs; skipped 2 smaller" in log()


def test_one_lmdb_serves_training_and_validation(train, haat):
    haat("prepare", "train", "val/hr", "--out", "store", "--scale", 2)
    roots = "dataroot_gt=store/HR.lmdb/", "dataroot_lq=store/LR_x2.lmdb"
    settings = [f"datasets:{phase}:{root}" for phase in ("train", "val") for root in roots]
    train(*settings, "datasets:train:num_worker_per_gpu=1", "val:save_img=true")
    assert len(os.listdir("experiments/run/visualization")) == 3
