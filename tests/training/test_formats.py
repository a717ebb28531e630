"""Files that a release wrote open in every later one. Never regenerate the files in format1/."""

from pathlib import Path

import pytest
import torch

from haat_arch import load
from tests.training.runs import log, state

RUN = Path(__file__).with_name("format1")


def test_a_format_1_checkpoint_gives_the_same_output():
    y = load(RUN / "models/net_g_3.pth")(torch.linspace(0, 1, 3 * 9 * 11).view(1, 3, 9, 11))
    assert y[0, :, 5, 7].tolist() == pytest.approx([0.1001, 0.3642, 0.3619], abs=1e-4)


def test_a_format_1_state_resumes(train):
    network = "network_g:num_groups=1", "network_g:upsampler=pixelshuffledirect"
    train(*network, f"path:resume_state={RUN}/training_states/3.state")
    weights = load("experiments/run/models/net_g_6.pth").parameters()
    memory = state()["optimizers"][0]["state"].values()
    assert [(6, p.shape) for p in weights] == [(m["step"], m["exp_avg"].shape) for m in memory]


@pytest.mark.parametrize("suffix", ["", ".lmdb"])
def test_format_1_data_trains(train, suffix):
    data = RUN.parent.parent / "data/format1/train"
    roots = {"train:dataroot_gt": f"HR{suffix}", "train:dataroot_lq": f"LR_x2{suffix}"}
    settings = [f"datasets:{key}={data / name}" for key, name in roots.items()]
    train(*settings, "train:total_iter=1")
    assert "train: 1 pairs" in log()
