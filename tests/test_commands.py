"""info, init and demo."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from haat_arch.checkpoint.files import BUNDLED
from haat_arch.inference.info import Cost
from tests.helpers import ROOT, photo, python, read_rgb, small_net, start, write_rgb


def test_info(haat):
    assert "15,383,541" in haat("info", ROOT / "options/train_HAAT_SRx4.yml")
    torch.save(small_net(upscale=3).state_dict(), "a.pth")
    assert re.search(r"upscale +3", haat("info", "a.pth"))
    text = haat("info", ROOT / "options/train_HAAT_SRx4.yml", "--size", "320x180")
    macs, flops = (float(x.replace(",", "")) for x in re.findall(r"([\d,.]+) G", text))
    assert "for a 320x180 input" in text and flops == pytest.approx(2 * macs, abs=0.2)
    haat("info", "tiny_x4", fails="did you mean 'tiny-x4'")


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("init", "options/train_tiny_x4.yml"),
        ("evaluate bicubic set --save out --json", "out/set/a.png"),
        ("prepare test set --out out", "out/LR_x4/a.png"),
    ],
)
def test_work_ends_well_when_its_reader_leaves_early(command, written):
    write_rgb(Path("set/a.png"), photo())
    process = start("-m", "haat_arch", *command.split())
    process.stdout.close()
    assert process.wait(300) == 0 and Path(written).is_file()


def test_flops_count_attention_and_grow_with_the_area():
    def flops(side, window):
        return 2 * Cost.of(small_net(hgab=False, window_size=window), side, side).macs

    widths = 12 + 17 + 22 + 27 + 32
    assert flops(16, 8) - flops(16, 4) == 16 * 16 * 4 * (64 - 16) * widths
    assert flops(48, 4) - flops(16, 4) == (flops(32, 4) - flops(16, 4)) * 8 / 3


def test_init_from_a_wheel_keeps_the_users_edits():
    ignored = shutil.ignore_patterns(".*", "*.lmdb", "demo", "experiments", "results", "build")
    shutil.copytree(
        ROOT,
        "source",
        ignore=lambda at, names: (
            ignored(at, names)
            | {name for name in names if at.endswith("datasets") and name != "README.md"}
        ),
    )
    python("-c", "from setuptools.build_meta import build_wheel as b; b('..')", cwd="source")
    (wheel,) = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    shutil.rmtree("source")
    Path("work/options").mkdir(parents=True)
    Path("work/options/train_HAAT_SRx4.yml").write_text("mine")
    Path("site/options").mkdir()  # another package's, beside ours
    python("-m", "haat_arch", "init", "../work", cwd="site")
    assert sorted(os.listdir("work/options")) == sorted(os.listdir(ROOT / "options"))
    assert Path("work/options/train_HAAT_SRx4.yml").read_text() == "mine"
    assert Path("work/datasets/README.md").exists() and Path("site/haat_arch/demo.yml").exists()
    assert {path.stem for path in Path("site/haat_arch/weights").iterdir()} == set(BUNDLED)


def test_a_short_demo_beats_bicubic_and_spares_other_files(haat):
    Path("demo").mkdir()
    Path("demo/comparison.png").write_text("mine")
    output = haat("demo", "--steps", 80)
    assert float(re.search(r"against bicubic: (\S+) dB", output)[1]) > 0.3
    assert read_rgb(Path("demo/run2/comparison.png")).shape[1] > 3 * 256
    assert Path("demo/comparison.png").read_text() == "mine"
