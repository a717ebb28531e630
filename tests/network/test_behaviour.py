import inspect
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from haat_arch import HAAT
from haat_arch import haat_arch as arch
from tests.helpers import SMALL, randomise, small_net

MAP = torch.zeros(1, 12, 12, 8)


def seen_by(attention, windows, y, x):
    """The pixels that the output at (y, x) depends on."""
    f = torch.randn(MAP.shape, dtype=torch.float64, requires_grad=True)
    arch.map_windows(randomise(attention).double(), windows, f)[0, y, x].square().sum().backward()
    return {tuple(at) for at in (f.grad[0].abs().sum(-1) > 1e-30).nonzero().tolist()}


@pytest.mark.parametrize("seed", range(20))
def test_joining_undoes_cutting(seed):
    pick = random.Random(seed).randint
    x = torch.randn(pick(1, 3), pick(1, 20), pick(1, 20), 2)
    interval = pick(1, 3)
    for windows in (
        arch.square_windows(x, 2 * pick(1, 3), shifted=bool(pick(0, 1))),
        arch.grid_windows(x, interval, interval * pick(1, 9)),
    ):
        assert torch.equal(windows.join(windows.cut(x)), x)


def box(rows, columns):
    return {(y, x) for y in rows for x in columns}


@pytest.mark.parametrize(
    ("shift", "pixel", "visible"),
    [
        (0, (5, 1), box(range(4, 8), range(4))),
        (2, (5, 3), box(range(2, 6), range(2, 6))),
        (2, (0, 0), box(range(2), range(2))),
        (2, (11, 7), box(range(10, 12), range(6, 10))),
        (2, (3, 1), box(range(2, 6), range(2))),
    ],
)
def test_what_window_attention_sees(shift, pixel, visible):
    windows = arch.square_windows(MAP, 4, shifted=shift > 0)
    assert seen_by(arch.WindowAttention(8, 2, 4), windows, *pixel) == visible


@pytest.mark.parametrize(
    ("region", "pixel", "visible"),
    [
        (8, (1, 2), box((1, 5), (2, 6))),
        (8, (9, 3), box((9,), (3, 7))),
        (8, (11, 11), {(11, 11)}),
        (64, (1, 2), box((1, 5, 9), (2, 6, 10))),
    ],
)
def test_what_grid_attention_sees(region, pixel, visible):
    windows = arch.grid_windows(MAP, 4, region)
    assert seen_by(arch.GridAttention(8, 2), windows, *pixel) == visible


def test_channel_attention_sees_all_of_its_own_image_only():
    f = torch.randn(2, 2, 3, 8, requires_grad=True)
    randomise(arch.ChannelAttention(8, 1))(f)[1, 0, 0].sum().backward()
    assert (f.grad.abs().sum(-1) > 0).flatten().tolist() == [False] * 6 + [True] * 6


def test_the_papers_sizes():
    with torch.device("meta"):
        haat, drct = HAAT(), HAAT(hgab=False)
    assert sum(p.numel() for p in drct.parameters()) == 14_139_579
    assert sum(p.numel() for p in haat.parameters()) == 15_383_541
    assert [layer.attn.heads for layer in haat.groups[0].sdrcb.layers] == [6, 4, 2, 6, 4]
    rates = [group.sdrcb.layers[4].drop.rate for group in haat.groups]
    assert rates == pytest.approx(torch.linspace(0, 0.1, 36)[::6].tolist())


@pytest.mark.parametrize("skip", [False, True])
def test_every_parameter_learns(skip):
    net = HAAT(upscale=2, **SMALL, bicubic_skip=skip)
    before = {name: p.detach().clone() for name, p in net.named_parameters()}
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(4):
        optimizer.zero_grad()
        (net(torch.rand(2, 3, 8, 8)) - torch.rand(2, 3, 16, 16)).abs().mean().backward()
        optimizer.step()
    assert [n for n, p in net.named_parameters() if (p - before[n]).abs().max() < 1e-5] == []


def test_it_starts_as_bicubic_with_the_skip():
    x = torch.rand(1, 3, 7, 5)
    wanted = torch.nn.functional.interpolate(x, scale_factor=3, mode="bicubic")
    assert_close(HAAT(scale=3, **SMALL, bicubic_skip=True)(x), wanted)


def test_drop_path_acts_on_whole_images_and_keeps_the_mean():
    layer = randomise(arch.DenseLayer(8, 4, 2, 4, 2, drop_path=0.5))
    torch.nn.init.zeros_(layer.attn.proj.weight)
    torch.nn.init.zeros_(layer.attn.proj.bias)
    x = torch.randn(1, 8, 8, 8).repeat(32, 1, 1, 1)
    windows = arch.square_windows(x, 4)
    outcomes = arch.map_windows(layer.train(), windows, x).detach()
    dropped = layer.transition(x[0])
    kept = 2 * arch.map_windows(layer.eval(), windows, x)[0] - dropped
    counts = [sum(torch.allclose(y, one, atol=1e-4) for y in outcomes) for one in (dropped, kept)]
    assert sum(counts) == 32 and min(counts) > 4


CHANGES = {
    "upscale": 3,
    "scale": 3,
    "in_chans": 1,
    "embed_dim": 16,
    "num_groups": 3,
    "num_heads": 3,
    "window_size": 2,
    "growth": 4,
    "mlp_ratio": 1,
    "grid_interval": 4,
    "grid_region": 4,
    "grid_heads": 1,
    "window_heads": 1,
    "squeeze_factor": 3,
    "drop_path_rate": 0.9,
    "img_range": 2.0,
    "use_checkpoint": True,
    "hgab": False,
    "branches": ["grid"],
    "upsampler": "pixelshuffledirect",
    "bicubic_skip": True,
    "repeat_edges": True,
    "init": "local",
}


@pytest.mark.parametrize("name", inspect.signature(HAAT).parameters)
def test_every_keyword_has_an_effect(name):
    def observe(**settings):
        torch.manual_seed(0)
        net, saved = HAAT(**{**SMALL, "num_groups": 2, **settings}), []
        if name != "init":
            randomise(net)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            return float(net(torch.rand(4, net.in_chans, 8, 8)).detach().sum()), len(saved)

    assert observe() == observe() != observe(**{name: CHANGES[name]})


@pytest.mark.parametrize(
    "settings",
    [
        {"upscale": 5},
        {"upscale": 2, "scale": 4},
        {"embed_dim": 182},
        {"num_groups": 0},
        {"num_heads": [6, 6]},
        {"window_size": 7},
        {"growth": 1.5},
        {"mlp_ratio": "2"},
        {"grid_region": 30},
        {"squeeze_factor": 181},
        {"window_heads": 46},
        {"drop_path_rate": 1},
        {"img_range": float("nan")},
        {"hgab": "false"},
        {"upsampler": ""},
        {"branches": "grid"},
        {"branches": ["grid", "chanel"]},
        {"init": "xavier"},
    ],
)
def test_impossible_values_are_named(settings):
    name, value = list(settings.items())[-1]
    with pytest.raises(ValueError, match=f"{name} must be") as caught:
        HAAT(**settings)
    assert repr(value) in str(caught.value)


def test_unknown_keywords_and_wrong_inputs_fail():
    with pytest.raises(TypeError, match="depths"):
        HAAT(depths=[6])
    with pytest.raises(ValueError, match=r"\[1, 4, 8, 8\]"):
        small_net()(torch.rand(1, 4, 8, 8))


def test_nothing_derived_from_the_weights_is_cached():
    net, other, x = small_net(0), small_net(1), torch.rand(1, 3, 8, 8)
    with torch.no_grad():
        net(x)
        for own, new in zip(net.parameters(), other.parameters(), strict=True):
            own.data.copy_(new)
        assert torch.equal(net(x), other(x))


@pytest.mark.parametrize(
    ("branch", "layer"),
    [("window", "w_msa"), ("shifted", "sw_msa"), ("grid", "grid_msa"), ("channel", "ca")],
)
def test_a_branch_that_is_off_has_no_weights_and_no_cost(branch, layer):
    def flops(net):
        with FlopCounterMode(display=False) as counter:
            net.to("meta")(torch.empty(1, 3, 8, 8, device="meta"))
        return counter.get_flop_counts()

    whole, less = small_net(), small_net(branches=[b for b in arch.BRANCHES if b != branch])
    gone = whole.state_dict().keys() - less.state_dict().keys()
    assert gone == {key for key in whole.state_dict() if f".{layer}." in key} != set()
    before, after = flops(whole), flops(less)
    saved = sum(before["Global"].values()) - sum(after["Global"].values())
    assert saved == sum(before[f"HAAT.groups.0.hgab.{layer}"].values()) > 0


def test_the_local_start_looks_at_edges_and_at_neighbours():
    net = HAAT(upscale=2, **SMALL, init="local")
    flat = net.conv_first(torch.full((1, 3, 3, 3), 5.0))[0, :, 1, 1]
    assert_close(flat, net.conv_first.bias)
    attention, offsets = net.groups[0].sdrcb.layers[0].attn, arch.all_offsets(4, 4, MAP.device)
    assert offsets[attention.position_table.argmax(0)].tolist() == [[0, 1], [1, 0]]
    values = attention.qkv.weight.chunk(3)[2]
    assert_close(attention.proj.weight @ values, -torch.eye(12))
