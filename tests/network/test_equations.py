"""The network against the literal transcription, and each fast path against the plain one."""

import random
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from haat_arch import haat_arch as arch
from tests.helpers import SMALL, small_net
from tests.network.reference import Reference


def expected(net, settings, x):
    reference = Reference(dict(net.named_parameters()), {"upscale": 2, **SMALL, **settings})
    return torch.stack([reference(image) for image in x])


def gradients(y, net, x):
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return torch.autograd.grad((y * probe).sum(), [x, *net.parameters()])


@pytest.mark.parametrize("size", [(8, 8), (4, 20), (13, 10), (1, 1), (2, 9)])
def test_values_and_gradients(size):
    net = small_net(num_groups=2).double()
    x = torch.rand(2, 3, *size, dtype=torch.float64, requires_grad=True)
    ours, theirs = net(x), expected(net, {"num_groups": 2}, x)
    assert_close(ours, theirs, atol=1e-10, rtol=0)
    assert_close(gradients(ours, net, x), gradients(theirs, net, x), atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_random_settings_and_sizes(seed):
    pick = random.Random(seed).choice
    interval = pick([1, 2, 3, 4])
    settings = {
        "upscale": pick([1, 2, 3, 4, 8]),
        "in_chans": pick([1, 3, 4]),
        "embed_dim": pick([8, 12, 20]),
        "num_heads": pick([1, 2, 3, 6]),
        "window_size": pick([2, 4, 6]),
        "growth": pick([1, 4, 7]),
        "mlp_ratio": pick([0.7, 1.5, 2]),
        "grid_interval": interval,
        "grid_region": interval * pick([1, 2, 3, 100]),
        "grid_heads": pick([1, 3]),
        "img_range": pick([1, 255.0]),
        "hgab": pick([True, True, False]),
        "branches": [name for name in arch.BRANCHES if pick([True, True, False])],
        "upsampler": pick(["pixelshuffle", "pixelshuffledirect"]),
        "bicubic_skip": pick([True, False]),
        "repeat_edges": seed % 2 == 1,
    }
    net = small_net(seed, **settings).double()
    x = torch.rand(pick([1, 3]), net.in_chans, pick(range(1, 15)), pick(range(1, 15))).double()
    with torch.no_grad():
        assert_close(net(x), expected(net, settings, x), atol=1e-9, rtol=0)


@pytest.mark.parametrize("repeat_edges", [False, True])
@pytest.mark.parametrize("scale", arch.SCALES)
def test_chunks_and_strips_are_exact(scale, repeat_edges, smallest_chunks):
    settings = {"upscale": scale, "repeat_edges": repeat_edges}
    net, x = small_net(**settings).double(), torch.rand(2, 3, 67, 9).double()
    with torch.no_grad():
        assert_close(net(x), expected(net, settings, x), atol=1e-10, rtol=0)


def test_real_chunk_sizes_and_convolutions_give_the_plain_result(monkeypatch):
    net, x, sizes = small_net(), torch.rand(1, 3, 330, 301), []
    convolve = torch.nn.functional.conv2d

    def spy(image, weight, *arguments, **keywords):
        if weight.shape[-1] == 1:
            sizes.append(image.numel())
        return convolve(image, weight, *arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "conv2d", spy)
    with torch.no_grad():
        fast = net(x)
        assert len(sizes) > 50 and max(sizes) <= 2**20  # whole, the narrowest map has 1.2 million
        monkeypatch.setattr(arch, "LOCAL_LAYERS", set())
        assert_close(fast, net.double()(x.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("processor", ["AVX2", "AVX512"])
def test_float32_paths_with_a_chunked_backward(processor, smallest_chunks, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    net, x = small_net(), torch.rand(2, 3, 29, 22, requires_grad=True)
    exact, x64 = small_net().double(), x.detach().double().requires_grad_()
    with mock.patch.object(torch.nn.functional, "conv2d", wraps=torch.conv2d) as convolve:
        ours = net(x)
    kernel_sides = {call.args[1].shape[-1] for call in convolve.call_args_list}
    assert (1 in kernel_sides) == (processor == "AVX512")
    theirs = expected(exact, {}, x64)
    assert_close(ours, theirs.float(), atol=1e-4, rtol=0)
    for got, wanted in zip(gradients(ours, net, x), gradients(theirs, exact, x64), strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


def test_recomputing_changes_no_gradient():
    x, results, calls = torch.rand(4, 3, 24, 24, requires_grad=True), [], []
    for flag in False, True:
        net = small_net(num_groups=2, drop_path_rate=0.9, use_checkpoint=flag)
        net.groups[0].sdrcb.register_forward_pre_hook(lambda *_, flag=flag: calls.append(flag))
        torch.manual_seed(0)
        results.append(gradients(net.train()(x), net, x))
    assert_close(*results)
    assert calls == [False, True, True]


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bf16(how):
    net, x = small_net(), torch.rand(2, 3, 9, 14)
    wanted = net(x)
    if how == "weights":
        got = net.bfloat16()(x.bfloat16())
    else:
        with torch.autocast("cpu", torch.bfloat16):
            got = net(x)
    assert got.dtype == (torch.bfloat16 if how == "weights" else torch.float32)
    assert 0 < (got - wanted).norm() < 0.03 * wanted.norm()
    got.sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters())


def test_compiles_whole_and_serves_new_sizes():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    net = small_net()
    compiled = torch.compile(net, backend=backend, fullgraph=True)
    with torch.no_grad():
        for size in (21, 26), (30, 19), (37, 41), (50, 23), (18, 33), (61, 62):
            x = torch.rand(1, 3, *size)
            assert_close(compiled(x), net(x), atol=1e-4, rtol=0)
    assert len(graphs) <= 3  # the first size, then small and large ones: convolutions differ


def test_a_training_step_compiles_whole():
    net, x = small_net(use_checkpoint=True).train(), torch.rand(2, 3, 8, 12, requires_grad=True)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True, dynamic=False)
    assert_close(gradients(compiled(x), net, x), gradients(net(x), net, x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [3, 8, 30])
def test_the_gpus_form_of_attention(width):
    x = torch.zeros(2, 7, 12, 1)
    for windows in (
        arch.square_windows(x[:, :4], 4),
        arch.square_windows(x, 4, True),
        arch.grid_windows(x, 2, 8),
    ):
        count, pixels, _ = windows.cut(x[:, : windows.height]).shape
        qkv = torch.randn(3, count, 2, pixels, width, dtype=torch.float64, requires_grad=True)
        bias = torch.randn(2, pixels, pixels, dtype=torch.float64, requires_grad=True)
        plain = arch.attend(*qkv, bias, windows)
        lanes = arch.attention_with_spare_lanes(*qkv, bias, windows.pieces, windows.penalty)
        assert_close(
            *([y, *torch.autograd.grad(y.square().sum(), [qkv, bias])] for y in (lanes, plain))
        )


def test_wide_heads_in_inference_give_the_equations_values():
    settings = {"embed_dim": 44, "num_heads": 1, "window_size": 12, "hgab": False}
    net, x = small_net(**settings), torch.rand(1, 3, 24, 20)
    with torch.no_grad(), torch.profiler.profile() as profile:
        got = net(x)
    assert not any("attention" in event.name for event in profile.events())
    assert_close(got, expected(net.double(), settings, x.double()).float(), atol=1e-4, rtol=0)
