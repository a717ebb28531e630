"""Muon on stacks of matrices, which is how a GPU runs it, against timm's one at a time."""

import copy
import functools

import pytest
import timm.optim
import torch

from haat_arch.training import muon

SHAPES = [(12, 7), (7, 12), (20, 20), (5, 300), (300, 9), (8, 4, 3, 3), (40, 4, 3, 3), (6,)]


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
def test_stacks_give_timms_steps(settings, monkeypatch):
    monkeypatch.setattr(muon, "stacking_pays", lambda _: True)
    iteration = functools.partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float64)
    monkeypatch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", iteration)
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
