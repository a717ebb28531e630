import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage.color import rgb2ycbcr

from haat_arch import upscale
from haat_arch.data.picture import Picture
from haat_arch.inference.upscaler import Upscaler
from tests.helpers import photo, psnr, read_rgb, small_net, write_rgb
from tests.training.runs import METRIC, dataset, figures, log, write_test_recipe


@pytest.fixture(autouse=True)
def _set5():
    for n in range(5):
        write_rgb(Path(f"Set5/HR/{n}.png"), photo(31 + n, 40, n))
    write_rgb(Path("dots/0.png"), photo(9, 9))


@pytest.mark.parametrize("channels", [3, 1])
def test_agrees_with_basicsr_test(haat, channels):
    torch.save(small_net(num_groups=2, in_chans=channels).state_dict(), "net.pth")
    haat("prepare", "test", "Set5", "--out", "pairs")
    plain, prepared = json.loads(haat("evaluate", "net.pth", "Set5", "pairs", "--json"))
    metrics = {"psnr_y": METRIC, "ssim_y": METRIC | {"type": "calculate_ssim"}}
    for name in ("psnr", "ssim") * (channels == 3):
        metrics[f"{name}_rgb"] = {"type": f"calculate_{name}", "crop_border": 4}
    pairs = dataset("pairs") | {"dataroot_gt": "pairs/HR_x2", "dataroot_lq": "pairs/LR_x2"}
    recipe = write_test_recipe("net.pth", datasets={"test": pairs}, val={"metrics": metrics})
    haat("test", "-opt", recipe, "--force_yml", f"network_g:in_chans={channels}")
    for name in metrics:
        (wanted,) = figures(log(kind="results"), name)
        assert plain[name] == prepared[name] == pytest.approx(wanted, abs=2e-4)


def test_the_protocols_by_hand(haat):
    flags = "--json", "--per-image", "--save", "out", "--sheet", "sheet.png"
    (result,) = json.loads(haat("evaluate", "bicubic", "Set5/HR", *flags))
    output, original = read_rgb("out/Set5/1.png"), photo(32, 40, 1)
    lumas = [rgb2ycbcr(image)[4:-4, 4:-4, 0] for image in (output, original)]
    assert (result["dataset"], result["scale"]) == ("Set5", 4)
    assert result["images"][1]["psnr_y"] == pytest.approx(psnr(*lumas), abs=1e-3)
    assert result["images"][1]["psnr_rgb"] == pytest.approx(
        psnr(output[8:-8, 8:-8], original[8:-8, 8:-8])
    )
    assert read_rgb("sheet.png").shape[0] > 5 * 256
    haat("evaluate", "bicubic", "Set5", "--save", "out", fails="--overwrite")


def test_the_table_quotes_the_paper_for_whole_benchmarks_only(haat):
    table = haat("evaluate", "bicubic", "Set5", "--scale", 3)
    assert all(text in table for text in ("Y, border 3", "RGB, border 6", "quoted", "35.17"))
    os.remove("Set5/HR/0.png")
    assert "quoted" not in haat("evaluate", "bicubic", "Set5")


def test_two_copies_of_a_benchmark_both_quote_the_paper(haat):
    shutil.copytree("Set5", "other/Set5")
    results = json.loads(haat("evaluate", "bicubic", "Set5", "other/Set5", "--json"))
    assert [result["dataset"] for result in results] == ["Set5_1", "Set5_2"]
    assert [result["quoted"]["HAAT"]["psnr_y"] for result in results] == [33.12, 33.12]


def test_self_ensemble_is_the_mean_of_eight_views():
    net, image = small_net(), photo(9, 14).astype(np.uint16) * 257
    with torch.no_grad():
        net.upsampler[-1].weight /= 20  # so that nothing is clipped
        net.upsampler[-1].bias /= 20
    views = [
        np.rot90(upscale(np.rot90(image[::flip], turn), net), -turn)[::flip]
        for turn in range(4)
        for flip in (1, -1)
    ]
    got = Upscaler(net, self_ensemble=True).picture(Picture(image)).pixels
    assert np.abs(got - np.mean(views, 0)).max() <= 1


def test_bad_folders(haat):
    haat("evaluate", "bicubic", "nowhere", fails="nowhere")
    haat("prepare", "test", "Set5", "--out", "pairs", "--scale", 2)
    haat("evaluate", "bicubic", "pairs", fails="not prepared for x4")
    haat("evaluate", "bicubic", "dots", fails="too small")
    Path("Set5/HR/9.png").write_text("no picture")
    haat("evaluate", "bicubic", "Set5", fails="9.png")
