"""What researchers run on a network: adapters, counters, pruning, exporters and derivatives."""

import copy
import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.jit import _serialization, _trace  # public in the older PyTorch of many forks
from torch.nn.utils import prune
from torch.testing import assert_close

from haat_arch import HAAT
from tests.helpers import small_net

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.rand(2, 3, 30, 27, generator=torch.Generator().manual_seed(0))
OTHER_SIZES = (1, 3, 5, 6), (3, 3, 16, 16), (1, 3, 21, 38)


def linear_layers(net):
    return {name: layer for name, layer in net.named_modules() if type(layer) is nn.Linear}


def test_lora_trains_every_adapter_and_merges():
    import peft

    net = small_net()
    config = peft.LoraConfig(r=2, target_modules=list(linear_layers(net)), init_lora_weights=False)
    before, adapted = net(X), peft.get_peft_model(net, config)
    after = adapted(X)
    after.square().mean().backward()
    gradients = [p.grad for p in adapted.parameters() if p.requires_grad]
    assert len(gradients) == 2 * 42 and all(gradient.abs().max() > 0 for gradient in gradients)
    with torch.no_grad():
        assert_close(adapted(X), after, atol=1e-4, rtol=0)
        assert_close(adapted.merge_and_unload()(X), after, atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.01


@pytest.fixture
def count_flops(monkeypatch):
    """fvcore's counter. On import it scripts two losses, which PyTorch no longer offers."""
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from fvcore.nn import FlopCountAnalysis

    return FlopCountAnalysis


def test_thop_and_fvcore_count_what_they_count_for_drct(count_flops):
    import thop
    from spandrel.architectures.DRCT import DRCT

    x = torch.rand(1, 3, 64, 64)
    nets = HAAT(num_groups=1, hgab=False), DRCT(depths=(6,), upscale=4, upsampler="pixelshuffle")
    ours, theirs = (thop.profile(net.eval(), (x,), verbose=False)[0] for net in nets)
    assert ours == pytest.approx(theirs, rel=0.01)  # DRCT's softmax is a module, and is counted
    ours, theirs = (count_flops(net, x).total() for net in nets)
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_fvcore_reaches_every_layer(count_flops):
    net = small_net()
    counts = count_flops(net, X).by_module()
    assert all(counts[name] > 0 for name in linear_layers(net))


def test_pruned_layers_train_and_stay_pruned():
    net = small_net()
    layers = linear_layers(net).values()
    for layer in layers:
        prune.l1_unstructured(layer, "weight", 0.5)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        net(X).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        masked = net(X)
        for layer in layers:
            prune.remove(layer, "weight")
            assert (layer.weight == 0).float().mean() == pytest.approx(0.5, abs=0.01)
        assert_close(net(X), masked, atol=1e-5, rtol=0)


def test_int8_quantisation():
    net = small_net()
    quantised = torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, torch.qint8)
    assert not linear_layers(quantised)
    with torch.no_grad():
        assert 0 < (quantised(X) - net(X)).norm() < 0.05 * net(X).norm()


def test_a_trace_saves_and_serves_other_sizes():
    net, file = small_net(), io.BytesIO()
    _serialization.save(_trace.trace(net, X), file)
    traced = _serialization.load(io.BytesIO(file.getvalue()))
    for shape in X.shape, *OTHER_SIZES:
        x = torch.rand(shape)
        assert_close(traced(x), net(x), atol=1e-4, rtol=0)


def test_the_torchscript_onnx_export():
    net, free = small_net(bicubic_skip=True), {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(net, (X,), "a.onnx", dynamo=False, input_names=["x"], dynamic_axes=free)
    session = onnxruntime.InferenceSession("a.onnx", providers=["CPUExecutionProvider"])
    for shape in X.shape, *OTHER_SIZES:
        x = torch.rand(shape)
        got = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
        assert_close(got, net(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_double_backward(frozen):
    net = small_net(hgab=True, upsampler="pixelshuffledirect").double().requires_grad_(not frozen)
    x = X[:1, :, :7, :10].double().requires_grad_()
    assert torch.autograd.gradgradcheck(net, (x,), fast_mode=True)


def test_a_gradient_penalty_in_float32():
    def penalty_gradients(net, x):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        gradients = torch.autograd.grad(slope.square().mean(), list(net.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    net = small_net()
    got = penalty_gradients(net, X.clone().requires_grad_())
    wanted = penalty_gradients(copy.deepcopy(net).double(), X.double().requires_grad_())
    assert (got - wanted).norm() < 1e-3 * wanted.norm()


def test_torch_func_gives_gradients_also_for_each_sample():
    net = small_net()
    weights = dict(net.named_parameters())

    def loss(weights, image):
        return torch.func.functional_call(net, weights, image[None]).square().mean()

    wanted = dict(
        zip(weights, torch.autograd.grad(loss(weights, X[1]), [*weights.values()]), strict=True)
    )
    assert_close(torch.func.grad(loss)(weights, X[1]), wanted, atol=1e-4, rtol=1e-3)
    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, X)
    assert_close({name: both[1] for name, both in each.items()}, wanted, atol=1e-4, rtol=1e-3)
