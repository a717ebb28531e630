"""Other networks, the table, the intervals and the attribution maps."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import spandrel
import torch
from spandrel import architectures
from torch import nn

from haat_arch import upscale
from haat_arch.data.bicubic import shrink
from haat_arch.inference.attribution import Patch, attribution, blurred, detail, diffusion_index
from haat_arch.inference.info import Cost
from haat_arch.inference.networks import Adapted, Model
from haat_arch.inference.scoring import Lead
from tests.helpers import photo, read_rgb, small_net, write_rgb
from tests.training.runs import dataset, figures, log, write_pairs, write_test_recipe

pytestmark = pytest.mark.filterwarnings("ignore")

SWINIR = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "upscale": 2}
SWINIR |= {"upsampler": "pixelshuffle"}
RRDB = {"num_in_ch": 3, "num_out_ch": 3, "scale": 2, "num_feat": 8, "num_block": 1}
OTHERS = {
    "SwinIR": SWINIR,
    "HAT": SWINIR | {"squeeze_factor": 4},
    "DAT": {"embed_dim": 32, "depth": [2], "num_heads": [2], "upscale": 2, "split_size": [2, 4]},
    "DRCT": SWINIR | {"gc": 4, "resi_connection": "identity"},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8, "upscale": 2},
    "Compact": {"num_feat": 8, "num_conv": 1, "upscale": 2},
}


def write_other(name):
    module = __import__(f"{architectures.__name__}.{name}", fromlist=[name])
    torch.save({"params": getattr(module, name)(**OTHERS[name]).state_dict()}, f"{name}.pth")
    return f"{name}.pth"


@pytest.fixture(autouse=True)
def _data():
    write_pairs(Path("val"), 3, side=26)


@pytest.mark.parametrize("name", OTHERS)
def test_spandrels_networks_give_spandrels_output(haat, name):
    file = write_other(name)
    for size in (3, 2), (13, 21):
        x = torch.tensor(photo(*size)).permute(2, 0, 1)[None] / 255
        wanted = spandrel.ModelLoader().load_from_file(file)(x)[0].permute(1, 2, 0) * 255
        assert np.abs(upscale(photo(*size), file, precision="fp32") - wanted.numpy()).max() < 0.51
    haat("upscale", "val/lr/0.png", "--model", file)
    assert read_rgb("upscaled/0.png").shape == (26, 30, 3)
    assert "MACs" in haat("info", file) and "val x2" in haat("evaluate", file, "val")


@pytest.mark.parametrize(
    ("kind", "model", "settings"), [("SwinIR", "SwinIRModel", SWINIR), ("RRDBNet", "SRModel", RRDB)]
)
def test_basicsrs_networks_score_as_in_basicsr_test(haat, kind, model, settings):
    from basicsr.utils.registry import ARCH_REGISTRY

    for n in range(3):  # no multiple of SwinIR's window, and one of what ESRGAN needs
        write_rgb(Path(f"val/hr/{n}.png"), high := photo(24, 40, n))
        write_rgb(Path(f"val/lr/{n}.png"), shrink(high, 2))
    network = {"type": kind, **settings}
    torch.save({"params": ARCH_REGISTRY.get(kind)(**settings).state_dict()}, "net.pth")
    changes = {"network_g": network, "model_type": model, "datasets": {"test": dataset("val")}}
    haat("test", "-opt", write_test_recipe("net.pth", **changes))
    for flags in [], ["--opt", "test.yml"]:
        (result,) = json.loads(haat("evaluate", "net.pth", "val", "--json", *flags))
        assert [result["psnr_y"]] == pytest.approx(figures(log(kind="results"), "psnr"), abs=2e-4)


def test_without_spandrel_the_install_line_is_given(haat, monkeypatch):
    file = write_other("Compact")
    torch.save({"weight": torch.ones(1)}, "odd.pth")
    haat("info", "odd.pth", fails=["odd.pth", "--opt"])
    monkeypatch.setitem(sys.modules, "spandrel", None)
    haat("evaluate", file, "val", fails=[file, "pip install spandrel"])


def test_macs_by_hand():
    net = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2))
    assert Cost.of(Adapted(net, 2, 3, 1), 10, 7) == (12 * 27 + 12, 12 * 27 * 70)


AWKWARD = "=a_b|c&d%#*.pth"


@pytest.fixture
def table(haat):
    torch.save(small_net().state_dict(), AWKWARD)
    for n in range(5):
        write_rgb(Path(f"Set5/{n}.png"), photo(30, 30, n))
    return lambda *flags: haat("evaluate", "tiny-x2", "Set5", "val", "--against", AWKWARD, *flags)


def test_rivals_are_scored_as_they_are_alone(haat, table):
    both = json.loads(table("--json", "--per-image", "--sheet", "sheet.png"))[0]
    (alone,) = json.loads(haat("evaluate", AWKWARD, "Set5", "--json"))
    (rival,) = both["against"]
    assert rival["psnr_y"] == alone["psnr_y"] and len(rival["images"]) == 5
    assert rival["lead"]["mean"] == pytest.approx(both["psnr_y"] - alone["psnr_y"])
    assert read_rgb("sheet.png").shape[1] // 384 == 4
    assert f"Lead over {AWKWARD}: +" in table()
    haat("evaluate", "tiny-x2", "val", "--against", "tiny-x4", fails="tiny-x4 is x4")


def test_the_three_tables(table):
    result = json.loads(table("--json"))[0]
    best, second = f"{result['psnr_y']:.2f}", f"{result['bicubic']['psnr_y']:.2f}"
    macs = f"{Cost.of(Model('tiny-x2').open(), 640, 360).macs / 1e9:.1f}"

    markdown = table("--table", "markdown")
    assert f"| {macs} | **{best}** |" in markdown and f"| bicubic |  |  | *{second}* |" in markdown
    assert r"| =a\_b\|c\&d%#\*.pth |" in markdown
    assert "| HAAT (quoted) |  |  | 38.74 | 0.9645 |  |  |" in markdown

    latex = table("--table", "latex")
    assert rf"\textbf{{{best}}}" in latex and rf"\underline{{{second}}}" in latex
    assert r"=a\_b\textbar{}c\&d\%\#{*}.pth &" in latex and "DRCT (quoted)" in latex

    rows = {row["Model"]: row for row in csv.DictReader(table("--table", "csv").splitlines())}
    assert (rows["tiny-x2"]["Set5 PSNR"], rows["tiny-x2"]["Set5 PSNR place"]) == (best, "best")
    assert float(rows[f"'{AWKWARD}"]["Set5 won"]) == 1


def test_the_interval_is_that_of_the_paired_mean():
    generator = np.random.default_rng(0)
    shared, leads = generator.normal(30, 5, 400), generator.normal(0.02, 0.1, 400)
    ours, theirs = ({n: {"x": x} for n, x in enumerate(xs)} for xs in (shared + leads, shared))
    lead, half = Lead.of(ours, theirs, "x"), 1.96 * leads.std() / 20
    wanted = leads.mean(), leads.mean() - half, leads.mean() + half, (leads > 0).mean()
    assert tuple(lead) == pytest.approx(wanted, abs=4e-4)
    assert tuple(Lead.of(ours, ours, "x")) == (0, 0, 0, 0.5)


def convolutions(count):
    layers = [nn.Conv2d(3, 3, 3, padding=1) for _ in range(count)]
    return nn.Sequential(*layers, nn.Conv2d(3, 12, 1), nn.PixelShuffle(2)).double()


def test_a_map_covers_exactly_the_reach_and_adds_up_to_the_change():
    image, patch, indices = np.random.default_rng(0).random((24, 24, 3)), Patch(16, 20, 7), []
    for reach in 0, 2, 5:
        net = convolutions(reach)
        shares, wanted = attribution(net, image, patch, steps=100), np.zeros((24, 24), bool)
        wanted[10 - reach : 14 + reach, 8 - reach : 12 + reach] = True
        assert np.array_equal(shares != 0, wanted)
        ends = (torch.tensor(x).permute(2, 0, 1)[None] for x in (image, blurred(image, 1.2)))
        sharp, soft = (detail(net(x)[0], patch).item() for x in ends)
        assert shares.sum() == pytest.approx(sharp - soft, rel=0.01)
        indices.append(diffusion_index(shares))
    assert indices == sorted(indices)


def test_windows_bound_the_map_and_the_hgab_opens_it():
    image = np.random.default_rng(0).random((48, 48, 3))
    local, wide = (
        attribution(small_net(hgab=on), image, Patch(0, 0, 4), 2) for on in (False, True)
    )
    assert np.abs(local[24:]).max() < 1e-30 < np.abs(wide).min()


def test_the_diffusion_index_by_hand():
    assert diffusion_index(np.ones((5, 5))) == 100
    assert diffusion_index(np.array([0, 0, 0, -7.0])) == 25
    assert diffusion_index(np.array([1, 3.0])) == 75


def test_lam_draws_each_network(haat):
    write_rgb(Path("a.png"), photo(60, 90))
    lam = "lam", "tiny-x2", "a.png", "--steps", 2, "--size", 48, "-o"
    output = haat(*lam, "b.png", "--at", 89, 0, "--against", write_other("SwinIR"))
    assert output.count("diffusion index") == 2 and read_rgb("b.png").shape[1] // 384 == 3
    haat(*lam, "c.png", "--at", 90, 0, fails="outside")
    haat(*lam, "a.png", "--at", 9, 9, "--overwrite", fails="replace the input")
