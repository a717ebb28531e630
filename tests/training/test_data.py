import json
import os
import random
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from basicsr.data.paired_image_dataset import PairedImageDataset
from PIL import Image

from haat_arch.data.bicubic import shrink
from haat_arch.training.dataset import ImagePairs
from haat_arch.training.sections import Data, filled
from haat_arch.training.stream import Stream
from tests.helpers import photo, write_rgb
from tests.training.runs import METRIC, assert_same, dataset, figures, log, saved, write_pairs

SAMPLING = {"scale": 2, "gt_size": 8, "use_hflip": True, "use_rot": True}


@pytest.mark.parametrize("phase", ["train", "val"])
@pytest.mark.parametrize("extra", [{}, {"color": "y"}, {"mean": [0.5] * 3, "std": [0.2] * 3}])
def test_samples_are_those_of_stock(phase, extra):
    write_pairs(Path("a"), 1)
    options = {**dataset("a"), **SAMPLING, "phase": phase, **extra}
    sets = ImagePairs(filled(Data, options, key=phase), 2), PairedImageDataset(options)
    for seed in range(12):
        ours, stock = ((random.seed(seed), pairs[0])[1] for pairs in sets)
        assert torch.equal(ours["lq"], stock["lq"]) and torch.equal(ours["gt"], stock["gt"])


@pytest.mark.parametrize(("share", "channels", "orders"), [(0, 3, 1), (0.5, 3, 6), (1, 1, 1)])
def test_both_sides_get_the_same_order_of_channels(share, channels, orders):
    high = np.random.default_rng(0).integers(64, 192, (8, 8, 3), np.uint8)
    write_rgb(Path("a/hr/0.png"), high)
    write_rgb(Path("a/lr/0.png"), shrink(high, 2))
    options = {**dataset("a"), "gt_size": 8, "shuffle_channels": share}
    pairs = ImagePairs(filled(Data, options, key="train"), 2, channels)
    random.seed(0)
    samples = [pairs[0] for _ in range(100)]
    assert len({sample["gt"].numpy().tobytes() for sample in samples}) == orders
    for sample in samples:
        gt, lq = (sample[side].permute(1, 2, 0).numpy() for side in ("gt", "lq"))
        assert np.allclose(shrink(gt, 2), lq, atol=2 / 255)


def test_shuffled_channels_are_seeded_by_the_sample(train):
    shuffled = "datasets:train:shuffle_channels=1"
    train("name=plain", "train:total_iter=1")
    train("name=whole", shuffled)
    train("train:total_iter=2", shuffled)
    train(shuffled, resume=True)
    assert_same(saved(), saved("whole"))
    assert figures(log(), "l_pix")[0] != figures(log("plain"), "l_pix")[0]
    train(shuffled, "datasets:train:type=SingleImageDataset", fails="shuffle_channels needs")


def test_each_epoch_is_a_new_permutation():
    order = Stream(range(7), seed=0, batch=21)[0].batch.view(3, 7)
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


def test_a_damaged_image_is_named_and_replaced_alike_on_every_run(train):
    os.truncate("train/hr/3.png", 200)
    train("name=whole")
    train("train:total_iter=2")
    train("datasets:train:num_worker_per_gpu=1", resume=True)
    assert log("whole").count("hr/3.png") == 1
    assert_same(saved(), saved("whole"))


def test_many_damaged_images_save_and_stop_the_run(train):
    for n in range(4):
        os.truncate(f"train/hr/{n}.png", 60)
    settings = "datasets:train:batch_size_per_gpu=1", "train:total_iter=30", "manual_seed=1"
    train(*settings, "logger:save_checkpoint_freq=99", fails=["4 training images", "hr/0.png"])
    assert f"Saved step {log().count('l_pix')}" in log()


@pytest.mark.parametrize("method", [cv2.INTER_AREA, cv2.INTER_CUBIC])
def test_lr_that_was_stretched_is_refused_and_lr_of_the_crop_is_not(train, method):
    high = photo(65, 65, 2)
    write_rgb(Path("train/hr/3.png"), high)
    write_rgb(Path("train/lr/3.png"), cv2.resize(high, (32, 32), interpolation=method))
    train(fails=["hr/3.png", "misaligned"])
    train("name=anyway", "train:total_iter=1", "datasets:train:check_alignment=false")
    write_rgb(Path("train/lr/3.png"), cv2.resize(high[:64, :64], (32, 32), interpolation=method))
    train("train:total_iter=1")


@pytest.mark.parametrize("store", ["HR.lmdb", "HR"])
def test_a_list_of_images_serves_either_store(train, haat, store):
    folders = ["--folders"] if store == "HR" else []
    haat("prepare", "train", "train/hr", "--out", "out", "--scale", 2, *folders)
    keys = [f"{n:07d}_{n}_00000_00000" for n in range(3)]
    Path("list.txt").write_text(
        f"{keys[0]}.png 20 24 3\r\n{keys[1]}.png (20,24,3) 1\n{keys[2]}.png\n"
    )
    roots = f"dataroot_gt=out/{store}", f"dataroot_lq=out/{store.replace('HR', 'LR_x2')}"
    train(
        *(f"datasets:train:{x}" for x in (*roots, "meta_info_file=list.txt")), "train:total_iter=1"
    )
    assert "train: 3 pairs" in log()


def test_hr_images_alone_train_as_their_pairs_do(train):
    train("name=pairs")
    train("datasets:train:type=ImageNetPairedDataset", "datasets:train:dataroot_lq=~")
    assert_same(saved(), saved("pairs"))


@pytest.mark.parametrize(
    ("channels", "dtype", "peak"),
    [(1, "u2", 4095), (3, "u2", 4095), (4, "u2", 1023), (5, "f4", 1), (2, "i2", 4095)],
)
def test_depth_and_channels_survive_from_prepare_to_upscale(train, haat, channels, dtype, peak):
    generator, originals = np.random.default_rng(0), []
    Path("deep").mkdir()
    for seed in range(2):
        bands = np.dstack([photo(24, 32, seed), photo(24, 32, 9)])[..., :channels]
        originals.append(((bands + generator.random(bands.shape)) / 256 * peak).astype(dtype))
        how = {"planarconfig": "contig"} if channels > 1 else {}
        tifffile.imwrite(
            f"deep/{seed}.tif", originals[-1].squeeze(), photometric="minisblack", **how
        )
    haat("prepare", "train", "deep", "--out", "store", "--scale", 2)
    haat("prepare", "test", "deep", "--out", "pairs", "--scale", 2)
    assert json.loads(Path("store/HR.lmdb/.sources.json").read_text())["format"] == 2

    roots = {"dataroot_gt": "store/HR.lmdb", "dataroot_lq": "store/LR_x2.lmdb"}
    stored = ImagePairs(filled(Data, dataset("a") | roots, key="val"), 2, channels)[1]
    for side, wanted in ("gt", originals[1]), ("lq", shrink(originals[1], 2)):
        assert np.abs(stored[side].permute(1, 2, 0).numpy() * peak - wanted).max() < 1e-3

    settings = [f"datasets:train:{key}={root}" for key, root in roots.items()]
    settings += ["datasets:val:dataroot_gt=pairs/HR_x2", "datasets:val:dataroot_lq=pairs/LR_x2"]
    train(*settings, f"network_g:in_chans={channels + 5}", fails="in_chans")
    border = 2 if channels in (1, 3) else 4
    settings.append(f"val:metrics:psnr={METRIC | {'crop_border': border}}")
    train(*settings, f"network_g:in_chans={channels}", "network_g:bicubic_skip=true")
    weights = "experiments/run/models/net_g_latest.pth"
    flags = "--json", "--per-image", "--save", "out"
    (result,) = json.loads(haat("evaluate", weights, "deep", *flags))
    score = result["psnr_y"] or result["psnr_rgb"]
    assert result["peak"] == peak and score == pytest.approx(figures(log(), "psnr")[-1], abs=2e-4)

    haat("upscale", "pairs/LR_x2", "--model", weights, "--peak", peak, "--format", "tiff")
    output = np.atleast_3d(tifffile.imread("upscaled/1.tiff"))
    error = (output.astype(float) - originals[1])[4:-4, 4:-4]
    if channels != 1:
        by_hand = 10 * np.log10(peak**2 / np.mean(error**2))
        assert result["images"][1]["psnr_rgb"] == pytest.approx(by_hand, abs=1e-3)
    assert output.dtype == dtype and len(np.unique(output)) > 256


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


def test_damage_is_seeded_by_the_sample(train):
    settings = [f"datasets:{phase}:type=HRImageDataset" for phase in ("train", "val")]
    settings += ["datasets:train:damage={clean: 0, noise: 1}", "datasets:val:damage=true"]
    train("name=clean", "train:total_iter=1")
    train("name=whole", *settings)
    train("train:total_iter=2", *settings)
    train("datasets:train:num_worker_per_gpu=1", *settings, resume=True)
    assert_same(saved(), saved("whole"))
    assert figures(log(), "psnr")[-1] == figures(log("whole"), "psnr")[-1]
    assert figures(log(), "l_pix")[0] != figures(log("clean"), "l_pix")[0]
    train(*settings, "datasets:train:damage:jpg=1", fails="'jpeg'")
    train("datasets:train:damage=true", fails="HRImageDataset")


def test_bytes_and_deep_pictures_share_a_batch():
    Path("hr").mkdir()
    cv2.imwrite("hr/a.png", np.full((8, 8, 3), 51, np.uint8))
    cv2.imwrite("hr/b.png", np.full((8, 8, 3), 65535, np.uint16))
    options = {"name": "a", "type": "HRImageDataset", "dataroot_gt": "hr", "gt_size": 8}
    for size in 1, 2:
        stream = Stream(ImagePairs(filled(Data, options, key="train"), 2), seed=0, batch=size)
        drawn = [stream.arrived(stream[at], torch.device("cpu")) for at in range(0, 2, size)]
        for side in "lq", "gt":
            means = torch.cat([each.batch[side] for each in drawn]).mean((1, 2, 3))
            assert sorted(means.tolist()) == pytest.approx([0.2, 1])


def test_a_damaged_patch_lies_on_its_original():
    write_rgb(Path("hr/a.png"), photo(41, 50))
    options = {"name": "a", "type": "HRImageDataset", "dataroot_gt": "hr", **SAMPLING}
    del options["scale"]
    pairs = ImagePairs(filled(Data, options | {"damage": {"clean": 1}}, key="train"), 2)
    samples = [pairs.narrow_sample(0) for _ in range(20)]
    for sample in samples:
        high, low = (sample[side].permute(1, 2, 0).numpy() for side in ("gt", "lq"))
        assert high.shape == (8, 8, 3) and np.array_equal(shrink(high, 2), low)
    assert len({sample["gt"].numpy().tobytes() for sample in samples}) > 10
