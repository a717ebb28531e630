import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from haat_arch import HAAT, load
from haat_arch.checkpoint.files import write_file
from haat_arch.errors import UserError
from haat_arch.haat_arch import BRANCHES
from tests.helpers import randomise, small_drct, small_net


@pytest.mark.parametrize("seed", range(20))
def test_any_network_is_rebuilt_from_its_state_dict(seed):
    pick = random.Random(seed).choice
    net = small_net(
        upscale=pick([1, 2, 3, 4, 8]),
        in_chans=pick([1, 3, 4]),
        embed_dim=pick([12, 20, 28]),
        num_groups=pick([1, 2]),
        num_heads=pick(range(1, 8)),
        growth=pick(range(1, 9)),
        mlp_ratio=pick([0.3, 1, 1.1, 2.66]),
        squeeze_factor=pick([1, 5, 11]),
        grid_interval=pick([1, 2, 4]),
        img_range=pick([0.3, 255]),
        hgab=pick([True, False]),
        branches=[name for name in BRANCHES if pick([True, False])],
        upsampler=pick(["pixelshuffle", "pixelshuffledirect"]),
        bicubic_skip=pick([True, False]),
        repeat_edges=pick([True, False]),
    )
    torch.save({"params": net.state_dict()}, "a.pth")
    again, x = load("a.pth"), torch.rand(1, net.in_chans, 9, 13)
    assert torch.equal(again(x), net(x)) and not again.training


@pytest.mark.parametrize("hgab", [False, True])
@pytest.mark.parametrize(("scale", "groups"), [(2, 2), (3, 2), (4, 12)])
def test_drct_gives_drcts_output(scale, groups, hgab):
    drct, x = small_drct(scale, groups), torch.rand(2, 3, 12, 20)
    torch.save({"params": drct.state_dict()}, "a.pth")
    assert_close(
        load("a.pth", hgab=hgab, **{"squeeze_factor": 2} if hgab else {})(x),
        drct(x),
        atol=1e-4,
        rtol=0,
    )


def test_drct_at_its_real_width():
    from spandrel.architectures.DRCT import DRCT

    drct = randomise(DRCT(depths=(6,), upscale=4, upsampler="pixelshuffle")).eval()
    torch.save({"params_ema": drct.state_dict()}, "a.pth")
    with torch.no_grad():
        x = torch.rand(1, 3, 32, 48)
        assert_close(load("a.pth", hgab=True)(x), drct(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [small_net, small_drct])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_containers(make, prefix):
    net, x = make(), torch.rand(1, 3, 8, 8)
    state = {prefix + key: value.contiguous() for key, value in net.state_dict().items()}
    torch.save(state, "bare.pth")
    torch.save({"params": {}, "params_ema": state}, "both.pth")
    safetensors.torch.save_file(state, "flat.safetensors")
    torch.save({"epoch": 3, "state_dict": state}, "loop.pth")
    torch.save(torch.optim.swa_utils.AveragedModel(net).state_dict(), "averaged.pth")
    ema = {f"ema_model.{key}": value for key, value in net.state_dict().items()}
    online = {f"online_model.{key}": value * 0 for key, value in net.state_dict().items()}
    torch.save({"step": torch.tensor(9), **online, **ema}, "ema_pytorch.pth")
    for name in os.listdir():
        assert_close(load(name)(x), net(x), atol=1e-4, rtol=0)


def test_a_checkpoint_is_four_bytes_a_parameter():
    net = HAAT(num_groups=1)
    torch.save(net.state_dict(), "a.pth")
    assert os.path.getsize("a.pth") < 4.02 * sum(p.numel() for p in net.parameters())
    assert net.state_dict().keys() - dict(net.named_parameters()).keys() == {"_extra_state"}


def test_the_constructor_wins():
    state, net = small_net().state_dict(), small_net(grid_region=16)
    net.load_state_dict(state)
    assert net.bfloat16().state_dict()["_extra_state"].tolist() == [2, 2, 16, 1, 0, 0]
    with pytest.warns(UserWarning, match="bicubic_skip"):
        small_net(bicubic_skip=True).load_state_dict(state)


def test_format_1_pads_with_zeros_and_keeps_its_mark():
    net, x = small_net(bicubic_skip=True), torch.rand(1, 3, 9, 8)
    state = net.state_dict() | {"_extra_state": torch.tensor([1.0, 2, 8, 1, 1])}
    torch.save(state, "a.pth")
    assert torch.equal(load("a.pth")(x), net(x))
    with pytest.raises(UserError, match="repeat_edges"):
        load("a.pth", repeat_edges=True)
    with pytest.warns(UserWarning, match="repeat_edges"):
        small_net(bicubic_skip=True, repeat_edges=True).load_state_dict(state)

    torch.save(state | {"_extra_state": torch.tensor([1.0, 2, 8, 1, 1, 1])}, "other_class.pth")
    with pytest.raises(UserError, match="--import"):
        load("other_class.pth")


def test_overrides():
    torch.save(small_net().state_dict(), "a.pth")
    assert load("a.pth", grid_region=128).grid_region == 128
    for name, value in ("scale", 4), ("hgab", False), ("img_range", 2), ("grid_region", 3):
        with pytest.raises(UserError, match=name):
            load("a.pth", **{name: value})


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: {"params": s, "extra": RunsCode()}, "plain values"),
        (lambda s: [1, 2], "no network weights"),
        (lambda s: {"weight": torch.ones(1)}, "not a HAAT or DRCT"),
        (lambda s: {k: v for k, v in s.items() if k != "conv_body.bias"}, "conv_body.bias"),
        (lambda s: s | {"extra": torch.ones(1)}, "extra has no place"),
        (lambda s: s | {"conv_body.bias": s["conv_body.bias"] / 0}, "not finite"),
        (lambda s: s | {"_extra_state": torch.tensor([3.0])}, "later release"),
        (lambda s: s | {"_extra_state": torch.tensor([2.0, 2, 8, 1, 0])}, "damaged"),
        (lambda s: s | {"_extra_state": torch.tensor([1.0, 2, 8, 1])}, "damaged"),
        (lambda s: s | {"conv_first.weight": torch.ones(1).expand(40_000, 3, 3, 3)}, "no valid"),
    ],
)
def test_bad_checkpoints(change, words):
    torch.save(change(small_net().state_dict()), "a.pth")
    with pytest.raises(UserError, match=f"a.pth: .*{words}"):
        load("a.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_missing_and_damaged_files(name):
    with pytest.raises(UserError, match="no such checkpoint"):
        load(name)
    Path(name).write_text("<html>Quota exceeded</html>")
    with pytest.raises(UserError, match=name):
        load(name)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_a_zeroed_page_is_noticed(name):
    write_file({"params": small_net().state_dict()}, Path(name))
    load(name)
    data = Path(name).read_bytes()
    at = data.index(small_net().upsampler[2].weight.detach().numpy().tobytes())
    Path(name).write_bytes(data[:at] + bytes(4096) + data[at + 4096 :])
    with pytest.raises(UserError, match=f"{name}: damaged.*checksum"):
        load(name)


def test_weights_without_their_settings_are_not_guessed_at():
    net, x = small_net(bicubic_skip=True, img_range=2), torch.rand(1, 3, 8, 8)
    torch.save(dict(net.named_parameters()), "a.pth")
    with pytest.raises(UserError, match=r"img_range, bicubic_skip, grid_interval.*--opt"):
        load("a.pth")
    assert torch.equal(load("a.pth", bicubic_skip=True, img_range=2, grid_interval=2)(x), net(x))
