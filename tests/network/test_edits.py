"""Hooks, wrappers and replacements take effect, and inference gives what training gives."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from haat_arch import haat_arch as arch
from tests.helpers import randomise, small_net

pytestmark = pytest.mark.usefixtures("smallest_chunks")

X = torch.rand(2, 3, 67, 14, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
STOCK = small_net().double()
CONTAINERS = ("", "groups", "groups.0.sdrcb.layers")  # the network itself, and two plain lists
LAYERS = [name for name, _ in STOCK.named_modules() if name not in CONTAINERS]
KINDS = [name for name in LAYERS if ".layers." not in name or ".layers.1" in name]


@functools.cache
@torch.no_grad()
def stock_output():
    return STOCK(X)


def assert_takes_effect(net):
    trained = net.double().eval()(X)
    with torch.no_grad():
        assert_close(net(X), trained, atol=1e-9, rtol=0)
        assert (trained - stock_output()).abs().max() > 1e-4


def test_every_hook_fires_once_with_the_whole_output():
    net, seen = copy.deepcopy(STOCK), {True: [], False: []}
    for name in LAYERS:
        net.get_submodule(name).register_forward_hook(
            lambda _, __, y, name=name: seen[torch.is_grad_enabled()].append((name, y, y.clone()))
        )
    net(X)
    with torch.no_grad():
        net(X)
    for calls in seen.values():
        assert {name for name, *_ in calls} == set(LAYERS)
        assert len(calls) == len(LAYERS) + 5  # each Swin layer calls its `drop` twice
        assert all(torch.equal(kept, copied) for _, kept, copied in calls)  # none is overwritten
    assert_close([y for _, y, _ in seen[False]], [y for _, y, _ in seen[True]])


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments).tanh()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_any_layer_can_be_changed(name, how):
    net = copy.deepcopy(STOCK)
    layer = net.get_submodule(name)
    if how == "hook":
        layer.register_forward_hook(lambda _, __, y: y.tanh())
    else:
        net.set_submodule(name, Wrapper(layer))
    assert_takes_effect(net)


class Convolutional(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):  # [B, H, W, C]
        return x + self.body(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


@pytest.mark.parametrize("name", ["", ".sdrcb", ".hgab", ".hgab.ca", ".hgab.mlp"])
@pytest.mark.parametrize(
    "stand_in",
    [
        nn.Identity(),
        Convolutional(nn.Conv2d(12, 12, 3, padding=1)),
        Convolutional(nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 12, 1)),
    ],
    ids=["identity", "convolution", "pooling"],
)
def test_other_blocks_can_stand_in(name, stand_in):
    net = copy.deepcopy(STOCK)
    net.set_submodule(f"groups.0{name}", stand_in)
    assert_takes_effect(net)


SHARED = nn.Conv2d(12, 12, 7, padding=3)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(12, 12, 3, padding=1)],
        [nn.Conv2d(12, 12, 3, padding=4, dilation=4)],
        [nn.Conv2d(12, 12, 5, padding="same")],
        [nn.Conv2d(12, 12, 3, padding=1, padding_mode="circular")],
        [nn.Conv2d(12, 48, 3, padding=1, stride=2), nn.PixelShuffle(2)],
        [nn.AvgPool2d(9, stride=1, padding=4)],
        [nn.GroupNorm(2, 12)],
        [SHARED, SHARED],
    ],
)
def test_more_layers_in_the_upsampler(layers):
    net = copy.deepcopy(STOCK)
    net.upsampler = nn.Sequential(*map(randomise, layers), *net.upsampler)
    assert_takes_effect(net)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.flatten(0, -2).mean(0)


def test_a_pooling_layer_inside_a_swin_layer():
    net = copy.deepcopy(STOCK)
    layer = net.groups[0].sdrcb.layers[2]
    layer.mlp = nn.Sequential(layer.mlp, Centre())
    assert_takes_effect(net)


@pytest.mark.parametrize("edited", [arch.DenseLayer, arch.WindowAttention, arch.MLP])
@pytest.mark.parametrize("edit", [Centre(), F.softsign], ids=["pooling", "pointwise"])
def test_a_forward_that_was_edited_in_the_file(edited, edit, monkeypatch):
    before, forward = stock_output(), edited.forward
    monkeypatch.setattr(edited, "forward", lambda *arguments: edit(forward(*arguments)))
    trained = STOCK(X)
    with torch.no_grad():
        assert_close(STOCK(X), trained, atol=1e-9, rtol=0)
    assert (trained - before).abs().max() > 1e-4


def test_a_replacement_that_cannot_take_the_windows_fails():
    net = copy.deepcopy(STOCK)
    net.groups[0].sdrcb.layers[0].attn = nn.Identity()
    with pytest.raises(TypeError), torch.no_grad():
        net(X)
