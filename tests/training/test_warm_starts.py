import pytest
import torch

from haat_arch import HAAT
from tests.helpers import SMALL, small_drct, small_net
from tests.training.runs import assert_same, figures, log, saved, write_test_recipe

START, FROZEN = "path:pretrain_network_g=start.pth", "train:optim_g:lr=0"


def test_drct_scores_the_same_before_the_first_step(train, haat):
    weights = {"params": small_drct(groups=1).state_dict(), "params_ema": small_drct().state_dict()}
    torch.save(weights, "start.pth")
    train(START, "network_g:num_heads=3")
    as_drct = "network_g:num_heads=3", "network_g:hgab=false"
    haat("test", "-opt", write_test_recipe("start.pth"), "--force_yml", *as_drct)
    assert figures(log(), "psnr")[0] == figures(log(kind="results"), "psnr")[0]
    assert "new: groups.0.hgab, groups.1.hgab\n" in log()


@pytest.mark.parametrize(("scale", "new"), [(3, "upsampler.2"), (4, "none")])
def test_from_another_scale(train, haat, scale, new):
    start = small_net(upscale=scale, num_groups=2).state_dict()
    torch.save(start, "start.pth")
    train(START, FROZEN)
    weights = saved()
    assert f"new: {new}\n" in log()
    assert_same(weights["params"], weights["params_ema"])
    assert_same(weights["params"]["conv_body.weight"], start["conv_body.weight"])
    assert_same(list(weights["params"].values())[-1], list(start.values())[-1])
    haat("test", "-opt", write_test_recipe("start.pth"), fails="upscale")


@pytest.mark.parametrize("other", [{"num_groups": 3}, {"growth": 4}, {"img_range": 255}])
def test_weights_that_do_not_fit(train, other):
    torch.save(HAAT(2, **{**SMALL, "num_groups": 2, **other}).state_dict(), "start.pth")
    train(START, fails=["start.pth", *other])
    train(START, FROZEN, "path:strict_load_g=false")
    assert_same(saved()["params"]["conv_body.weight"], torch.load("start.pth")["conv_body.weight"])
    listed = {
        "num_groups": "not used: groups.2\n",
        "growth": "layers.1,",
        "img_range": "img_range=255",
    }
    assert listed[next(iter(other))] in log()
