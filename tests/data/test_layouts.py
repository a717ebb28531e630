"""The folders that people download, through `evaluate` and `prepare`."""

import json
import os
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from haat_arch.data.bicubic import shrink
from haat_arch.data.pairing import check_alignment
from haat_arch.errors import UserError
from tests.helpers import finish, photo, read_rgb, start, write_rgb

LAYOUTS = {
    "own LR": ("HR/{}.png", "LR/{}.png"),
    "EDSR": ("HR/{}.png", "LR_bicubic/X4/{}x4.png"),
    "BasicSR": ("GTmod12/{}.png", "LRbicx4/{}.png"),
    "SelfExSR": ("image_SRF_4/img_{}_SRF_4_HR.png", "image_SRF_4/img_{}_SRF_4_LR.png"),
    "Flickr2K": ("set_HR/{}.png", "set_LR_bicubic/X4/{}x4.png"),
    "side by side": ("{}.png", "{}x4.png"),
    "GT and LQ": ("gt/{}.png", "lq/{}.png"),
}


def blurred(seed):
    return cv2.GaussianBlur(shrink(photo(36, 48, seed), 4), (0, 0), 1)


def write_set(high, low=None, root="set"):
    for seed in range(3):
        write_rgb(Path(root, high.format(f"00{seed}")), photo(36, 48, seed))
        if low:
            write_rgb(Path(root, low.format(f"00{seed}")), blurred(seed))


@pytest.fixture
def score(haat):
    return lambda *arguments: json.loads(haat("evaluate", "bicubic", *arguments, "--json"))[0]


def sources():
    return list(json.loads(Path("out/HR/.sources.json").read_text())["sources"].values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_users_lr_is_used_and_never_taken_for_hr(haat, score, layout):
    high, low = LAYOUTS[layout]
    write_set(high, low)
    write_set("HR_x4/{}.png", "LR_x4/{}.png", root="wanted")
    wanted, fresh = score("wanted"), score("set", "--lr", "bicubic")
    assert fresh["psnr_y"] > wanted["psnr_y"] + 1 and "bicubic reduction" in fresh["lr"]
    for folder in "set", Path("set", high).parent:
        got = score(folder)
        assert (got["dataset"], got["count"], got["psnr_y"]) == ("set", 3, wanted["psnr_y"])
        assert got["lr"] == str(Path("set", low).parent)

    haat("prepare", "test", "set", "--out", "pairs")
    assert score("pairs")["psnr_y"] == wanted["psnr_y"]
    haat("prepare", "train", "set", "--out", "out", "--folders")
    assert sources() == [str(Path("set", high.format(f"00{n}"))) for n in range(3)]
    assert np.array_equal(read_rgb(min(Path("out/LR_x4").iterdir())), blurred(0))
    assert np.array_equal(read_rgb(min(Path("out/LR_x2").iterdir())), shrink(photo(36, 48), 2))


@pytest.mark.parametrize(("high", "low"), [("", ""), ("HR/", "LR/")])
def test_lr_images_of_several_scales_in_one_folder_are_all_used(haat, high, low):
    write_set(high + "{}.png", low + "{}x4.png")
    halves = [cv2.blur(shrink(photo(36, 48, seed), 2), (3, 3)) for seed in range(3)]
    for seed, half in enumerate(halves):
        write_rgb(Path(f"set/{low}00{seed}x2.png"), half)
    haat("prepare", "train", "set", "--out", "out", "--folders")
    assert len(sources()) == 3
    for scale, wanted in (2, halves[0]), (3, shrink(photo(36, 48), 3)), (4, blurred(0)):
        assert np.array_equal(read_rgb(min(Path(f"out/LR_x{scale}").iterdir())), wanted)


def test_div2k_is_split_by_purpose(haat, score):
    for split in "train", "valid":
        write_set(f"DIV2K_{split}_HR/{{}}.png", f"DIV2K_{split}_LR_bicubic/X4/{{}}x4.png")
        write_set(f"DIV2K_{split}_LR_unknown/X4/{{}}x4.png")
    assert score("set")["lr"] == "set/DIV2K_valid_LR_bicubic/X4"
    haat("prepare", "train", "set", "--out", "out", "--folders")
    assert {Path(source).parent.name for source in sources()} == {"DIV2K_train_HR"}


def test_a_benchmark_with_every_copy_counts_once(haat, score):
    write_set(*LAYOUTS["EDSR"])
    write_set(*LAYOUTS["BasicSR"])
    assert score("set")["lr"] == "set/LR_bicubic/X4" and score("set/GTmod12")["lr"] == "set/LRbicx4"
    haat("prepare", "train", "set", "--out", "out", "--folders")
    assert len(sources()) == 3


def test_what_is_ambiguous_is_named(haat, score):
    write_set("HR/{}.png", "LR/{}.png")
    haat("evaluate", "bicubic", "set", "--scale", 2, fails=["4 times smaller", "--lr"])
    haat("evaluate", "bicubic", "set/LR", fails="holds LR images")
    haat("prepare", "train", "set/LR", "--out", "out", fails="holds LR images")
    write_set(*LAYOUTS["EDSR"])
    haat("evaluate", "bicubic", "set", fails=["set/LR, set/LR_bicubic/X4", "--lr"])
    assert score("set", "--lr", "set/LR_bicubic")["lr"] == "set/LR_bicubic/X4"
    os.remove("set/LR/001.png")
    haat("evaluate", "bicubic", "set", "--lr", "set/LR", fails="001.png has no LR image")


def test_our_own_output_and_test_sets_are_no_originals(haat):
    write_set("{}.png")
    write_set("Set5/{}.png")
    haat("prepare", "test", "set", "--out", "set/pairs")
    haat("prepare", "train", "set", "--out", "set/earlier", "--folders")
    haat("evaluate", "bicubic", "set", "--save", "set/scored")
    haat("prepare", "train", "set", "--out", "out", "--folders")
    assert sources() == [f"set/00{n}.png" for n in range(3)]
    haat("evaluate", "bicubic", "set/scored/set", fails="no ground truth")


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_evaluate_writes_neither_over_nor_among_its_inputs(haat, suffix):
    write_set("{}" + suffix)
    before = {path: path.read_bytes() for path in Path("set").iterdir()}
    haat("evaluate", "bicubic", "set", "--save", ".", "--overwrite", fails="input")
    haat("evaluate", "bicubic", "set", "--sheet", "set/sheet.png", fails="among the inputs")
    assert {path: path.read_bytes() for path in Path("set").iterdir()} == before


def test_prepare_replaces_only_what_it_wrote(haat):
    write_set("{}.png")
    write_set("HR/{}.png", "LR_x4/{}.png", root="DIV")
    haat(
        "prepare",
        "train",
        "set",
        "--out",
        "DIV",
        "--folders",
        "--overwrite",
        fails="not written by",
    )
    haat("prepare", "test", "DIV", "--out", "DIV", "--scale", 2, "--overwrite")
    assert len(os.listdir("DIV/HR")) == len(os.listdir("DIV/LR_x4")) == 3
    haat("prepare", "test", "set", "--out", "set", fails="among the inputs")

    haat("prepare", "test", "set", "--out", "out")
    haat("prepare", "test", "set", "--out", "out", "--overwrite")
    write_rgb(Path("out/HR_x2/mine.png"), photo())
    haat("prepare", "test", "set", "--out", "out", "--overwrite", fails="out/HR_x2")


@pytest.mark.parametrize(("kind", "flags"), [("train", []), ("train", ["--folders"]), ("test", [])])
def test_data_of_the_last_release_still_counts_as_ours(haat, kind, flags):
    shutil.copytree(Path(__file__).with_name("format1") / kind, "out")
    before = set(os.listdir("out"))
    write_set("{}.png")
    haat("prepare", kind, "set", "--out", "out", "--scale", 3, *flags, fails="pass --overwrite")
    haat("prepare", kind, "set", "--out", "out", "--scale", 3, *flags, "--overwrite")
    assert len(before - set(os.listdir("out"))) in (1, 2)  # the other scale has gone


def test_sigterm_leaves_nothing_half_written():
    write_set("{}.png")
    script = """
import os, signal, sys, haat_arch.cli as c, haat_arch.data.stores as s
s.LmdbStore.add = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(c.main())"""
    finish(start("-c", script, "prepare", "train", "set", "--out", "out"), 128 + signal.SIGTERM)
    assert os.listdir("out") == [".lock"]


@pytest.mark.parametrize("seed", range(30))
def test_the_pixels_tell_a_stretched_lr_from_a_damaged_one(seed):
    generator = np.random.default_rng(seed)
    scale = int(generator.integers(2, 5))
    side = 60 * scale
    high = photo(side + scale - 1, side + int(generator.integers(scale)), seed)
    methods = cv2.INTER_AREA, cv2.INTER_CUBIC, cv2.INTER_LINEAR
    right = [cv2.resize(high[:side, :side], (60, 60), interpolation=method) for method in methods]
    right += [shrink(high, scale), high[:side:scale, :side:scale], right[0] // 4]
    right.append(cv2.GaussianBlur(right[0], (0, 0), 1.5))
    right.append(right[0] + generator.normal(0, 15, right[0].shape))
    for low in right:
        check_alignment(high, low, scale, "a")
    with pytest.raises(UserError, match="misaligned"):
        check_alignment(
            high, cv2.resize(high, (60, 60), interpolation=methods[seed % 3]), scale, "a"
        )


def test_a_mixed_folder_loses_no_original_and_gains_no_copy(haat, score):
    write_set("a{}_HR.png", "a{}_LR.png")
    write_set("a{}_bicubic.png")
    assert score("set")["count"] == 3
    write_set("holiday{}.png")
    haat("evaluate", "bicubic", "set", fails="holiday000.png has no LR image")
    assert score("set", "--lr", "bicubic")["count"] == 6
    write_set("a{}_LR.png", root="small")
    haat("evaluate", "bicubic", "small", fails="no ground truth")
