"""Muon on stacks of matrices, against timm's one at a time."""

import copy
from unittest import mock

import pytest
import timm.optim
import torch

from haat_arch.training import muon

SHAPES = [(12, 7), (7, 12), (20, 20), (5, 300), (300, 9), (8, 4, 3, 3), (40, 4, 3, 3), (6,)]
ITERATION = timm.optim.muon.zeropower_via_newtonschulz


def in_float64(*arguments, dtype=None, **keywords):
    return ITERATION(*arguments, **keywords, dtype=torch.float64)


@pytest.mark.parametrize("size_step", [1, 256])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": True, "weight_decay": 0.5, "momentum": 0.7},
        {"adjust_lr_fn": None, "ns_steps": 3, "ns_coefficients": "original", "safety_factor": 2},
        {"adjust_lr_fn": "original", "conv_mode": "batched"},
        {"algo": "adamuon"},
        {"scale_eps": True, "eps": 10.0},
    ],
)
def test_stacks_give_timms_steps(settings, size_step, monkeypatch):
    monkeypatch.setattr(muon, "size_step", lambda _: size_step)
    monkeypatch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", in_float64)
    ours = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]
    theirs = copy.deepcopy(ours)
    optimizers = muon.Muon(ours, 0.1, **settings), timm.optim.Muon(theirs, 0.1, **settings)
    for step in range(4):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            is_unused = index == step
            a.grad = None if is_unused else torch.randn_like(a) * 10**-index
            b.grad = copy.deepcopy(a.grad)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close([a.grad for a in ours], [b.grad for b in theirs])
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))


@pytest.mark.parametrize(("is_fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_is_used_only_where_it_is_fast(is_fast, dtype, monkeypatch):
    monkeypatch.setattr(muon, "has_fast_bf16", lambda _: is_fast)
    weight = torch.randn(12, 7, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    optimizer = muon.Muon([weight], 0.1)
    optimizer.step()
    with mock.patch.object(timm.optim.muon, "zeropower_via_newtonschulz", wraps=ITERATION) as spy:
        optimizer.step()
    assert [call.kwargs["dtype"] for call in spy.call_args_list] == [dtype]
