"""`haat convert`, and spandrel."""

import sys

import pytest
import spandrel
import torch
from basicsr.models.sr_model import SRModel
from torch.testing import assert_close

import haat_arch
from haat_arch import load
from tests.helpers import randomise, small_drct, small_net

X = torch.linspace(0, 1, 3 * 8 * 12).view(1, 3, 8, 12)


def test_between_formats(haat):
    raw, ema = small_net(0), small_net(1)
    torch.save({"params": raw.state_dict(), "params_ema": ema.state_dict()}, "a.pth")
    haat("convert", "a.pth", "b.safetensors")
    haat("convert", "a.pth", "c.pth")
    assert torch.equal(load("b.safetensors")(X), ema(X))
    assert_close(
        {key: torch.load("c.pth")[key] for key in ("params", "params_ema")}, torch.load("a.pth")
    )
    haat("convert", "b.safetensors", "c.pth", fails="--overwrite")
    haat("convert", "b.safetensors", "c.pth", "--overwrite")
    haat("convert", "c.pth", "b.safetensors", "--overwrite")
    haat("convert", "c.pth", "c.pth", "--overwrite", fails="replace the input")
    haat("convert", "b.safetensors", "a.pth", "--overwrite", fails="not written by haat convert")
    haat("convert", "a.pth", "a.bin", fails=".onnx")


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_stock_srmodel_loads_a_starting_point(haat, scale):
    from spandrel.architectures.DRCT import DRCT

    drct = randomise(DRCT(depths=(6,), embed_dim=24, upscale=2, upsampler="pixelshuffle")).eval()
    torch.save({"params": drct.state_dict()}, "drct.pth")
    haat("convert", "drct.pth", "start.pth", "--add-hgab", "--scale", scale)
    network = {"type": "HAAT", "upscale": scale, "embed_dim": 24, "num_groups": 1}
    options = {"num_gpu": 0, "dist": False, "is_train": False, "network_g": network}
    net = SRModel(options | {"path": {"pretrain_network_g": "start.pth"}}).net_g.eval()
    assert_close(*(torch.load("start.pth")[key] for key in ("params", "params_ema")))
    assert_close(net.conv_body.weight, drct.conv_after_body.weight)
    if scale == 2:
        x = torch.rand(1, 3, 32, 32)
        assert_close(net(x), drct(x), atol=1e-4, rtol=0)


def test_a_wrong_export_is_not_saved(haat, monkeypatch, tmp_path):
    from haat_arch.inference import export

    torch.save(small_net(hgab=False).state_dict(), "a.pth")
    monkeypatch.setattr(export, "TOLERANCE", -1)
    haat("convert", "a.pth", "a.onnx", fails="not saved")
    assert not (tmp_path / "a.onnx").exists()


def test_a_missing_extra_gives_the_install_line(haat, monkeypatch):
    torch.save(small_net().state_dict(), "a.pth")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    haat("convert", "a.pth", "a.onnx", fails="pip install onnx onnxscript onnxruntime")


def test_spandrel_opens_haat_and_still_drct():
    haat_arch.spandrel.install()
    assert haat_arch.spandrel.install() == []
    net, x = small_net(upscale=3), torch.rand(1, 3, 5, 7)
    torch.save({"params_ema": net.state_dict()}, "haat.pth")
    torch.save({"params": small_drct().state_dict()}, "drct.pth")
    model = spandrel.ModelLoader().load_from_file("haat.pth")
    assert (model.architecture.id, model.scale, model.supports_half) == ("HAAT", 3, False)
    assert_close(model(x), net(x).clamp(0, 1))
    assert (model.to(torch.bfloat16)(x.bfloat16()) - net(x).clamp(0, 1)).abs().mean() < 0.03
    assert spandrel.ModelLoader().load_from_file("drct.pth").architecture.id == "DRCT"
