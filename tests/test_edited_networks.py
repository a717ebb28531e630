"""An edited network through every command, and the edits that docs/architecture.md prints."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import spandrel
import torch
from basicsr.utils.registry import ARCH_REGISTRY

import haat_arch
from haat_arch import load, upscale
from haat_arch.errors import UserError
from tests.helpers import ROOT, photo, read_rgb, small_net, write_rgb
from tests.training.runs import (
    assert_same,
    figures,
    log,
    saved,
    write_pairs,
    write_recipe,
    write_test_recipe,
)

SOURCE = (ROOT / "haat_arch/haat_arch.py").read_text()
WEIGHTLESS = SOURCE.replace("z_5, alpha=0.2", "z_5, alpha=20")
PRINTED = re.findall(
    r"```(\w+)\n(.*?)```",
    (ROOT / "docs/architecture.md")
    .read_text()
    .split("## Changing the network")[1]
    .split("\n## ")[0],
    re.DOTALL,
)
OTHER_GATE = """
from basicsr.utils.registry import ARCH_REGISTRY
from torch import nn
from haat_arch import HAAT

@ARCH_REGISTRY.register()
class MyNet(HAAT):
    def __init__(self, gate_width=5, **settings):
        super().__init__(**settings)
        for group in self.groups:
            group.hgab.ca = nn.Sequential(nn.Linear(12, gate_width), nn.Linear(gate_width, 12))
"""
FACTORY = """
from basicsr.utils.registry import ARCH_REGISTRY
from haat_arch import HAAT

@ARCH_REGISTRY.register()
def MyNet(**settings):
    net = HAAT(**settings)
    net.norm_last.register_forward_hook(lambda layer, x, y: 3 * y)
    return net
"""
EDITS = {
    "new weights": ("my_arch.py", "MyNet", OTHER_GATE),
    "renamed copy": ("my_arch.py", "MyNet", re.sub(r"\bHAAT\b", "MyNet", WEIGHTLESS)),
    "copy": ("edits/haat_arch.py", "HAAT", WEIGHTLESS),
    "function": ("my_arch.py", "MyNet", FACTORY),
}
LATEST = "experiments/run/models/net_g_latest.pth"


@pytest.fixture
def forget():
    """Undo --import, as a new process would."""
    entries, path = dict(ARCH_REGISTRY._obj_map), list(sys.path)

    def undo():
        ARCH_REGISTRY._obj_map.clear()
        ARCH_REGISTRY._obj_map.update(entries)
        sys.path[:] = path
        for name in "my_arch", "haat_arch_":
            sys.modules.pop(name, None)

    yield undo
    undo()


@pytest.fixture
def run(haat, forget):
    write_pairs(Path("train"), 7)
    write_pairs(Path("val"), 2, side=24)
    write_recipe("recipe.yml")

    def fresh(*arguments, **how):
        forget()
        return haat(*arguments, **how)

    return fresh


def write_edit(name):
    file, kind, text = EDITS[name]
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text)
    return ("--import", file), f"network_g:type={kind}"


@pytest.mark.parametrize("edit", EDITS)
def test_it_trains_resumes_and_is_scored_as_itself(run, forget, edit):
    imports, kind = write_edit(edit)
    train = "train", "-opt", "recipe.yml", "--auto_resume"
    run(*train, *imports, "--force_yml", kind, "name=whole")
    run(*train, *imports, "--force_yml", kind, "train:total_iter=2")
    run(*train, "--force_yml", kind, fails="--import")
    run(*train, *imports, "--force_yml", kind)
    assert_same(saved(), saved("whole"))
    assert "WARNING" not in log()
    score = figures(log(), "psnr")[-1]

    run("test", "-opt", write_test_recipe(LATEST), *imports, "--force_yml", kind)
    assert figures(log(kind="results"), "psnr") == [score]
    run("convert", LATEST, "net.safetensors", *imports)
    for weights in LATEST, "net.safetensors":
        (result,) = json.loads(run("evaluate", weights, "val/hr", "--json", *imports))
        assert result["psnr_y"] == pytest.approx(score, abs=2e-4)
    assert re.search(rf"type +{EDITS[edit][1]}", run("info", LATEST, *imports))
    run("upscale", write_rgb(Path("a.png"), photo(9, 7)), "--model", LATEST, *imports)
    assert np.array_equal(read_rgb("upscaled/a.png"), upscale(photo(9, 7), load(LATEST)))

    run("test", "-opt", "test.yml", fails=[LATEST, "--import"])
    torch.save(saved()["params_ema"], "bare.pth")
    haat_arch.spandrel.install()
    for weights in LATEST, "net.safetensors", "bare.pth":
        run("evaluate", weights, "val/hr", fails=[weights, "--import"])
        with pytest.raises(UserError, match="--import"):
            spandrel.ModelLoader().load_from_file(weights)


def test_a_renamed_copy_leaves_haat_registered(run):
    imports, _ = write_edit("renamed copy")
    run("info", "recipe.yml", *imports)
    assert ARCH_REGISTRY.get("HAAT") is haat_arch.HAAT
    assert ARCH_REGISTRY.get("MyNet").__module__ == "my_arch"


def test_opt_chooses_the_network_for_weights_that_name_none(run):
    def score(*flags, **how):
        return run("evaluate", "stock.pth", "val/hr", "--json", *flags, **how)

    torch.save(small_net(num_groups=2).state_dict(), "stock.pth")
    imports, _ = write_edit("function")
    Path("mine.yml").write_text(Path("recipe.yml").read_text().replace("HAAT", "MyNet"))
    assert score() == score("--opt", "recipe.yml") != score("--opt", "mine.yml", *imports)
    assert score("--opt", "mine.yml", "--import", "my_arch") == score("--opt", "mine.yml", *imports)
    score(*imports, fails="--opt")
    score("--opt", "mine.yml", fails=["MyNet", "--import"])


def test_stock_weights_start_an_edited_network(run):
    torch.save(small_net(num_groups=2).state_dict(), "stock.pth")
    imports, kind = write_edit("new weights")
    train = "train", "-opt", "recipe.yml", *imports, "--force_yml", kind, "train:optim_g:lr=0"
    run(*train, "path:pretrain_network_g=stock.pth", fails=["stock.pth", "hgab.ca.0.weight"])
    run(*train, "path={pretrain_network_g: stock.pth, strict_load_g: false}")
    assert "new: groups.0.hgab.ca, groups.1.hgab.ca\n" in log()
    assert "not used: groups.0.hgab.ca, groups.1.hgab.ca\n" in log()
    assert_same(saved()["params"]["conv_body.weight"], torch.load("stock.pth")["conv_body.weight"])


def test_a_mistake_in_the_imported_file_is_located(run):
    Path("my_arch.py").write_text("import torch\ntorch.nn.Lineer\n")
    run("info", "tiny-x4", "--import", "my_arch.py", fails=["my_arch.py, line 2", "Lineer"])
    run("info", "tiny-x4", "--import", "absent.py", fails="absent.py: no such file")


def test_the_printed_branch_switch():
    namespace = {}
    exec(PRINTED[0][1], namespace)
    assert namespace["net"].groups[0].hgab.grid_msa is None
    torch.save(namespace["net"].state_dict(), "a.pth")
    assert load("a.pth").groups[5].hgab.grid_msa is None


def test_the_printed_block_swap(run):
    Path("my_arch.py").write_text(PRINTED[1][1])
    Path("options").mkdir()
    Path("options/train_tiny_x4.yml").write_text(Path("recipe.yml").read_text())
    write_rgb(Path("datasets/Set5/a.png"), photo())
    train, evaluate = (line.split()[1:] for line in PRINTED[2][1].replace("\\\n", "").splitlines())
    run(*train)
    assert "groups.1.hgab.conv.weight" in saved("conv")["params"]
    assert "net_g_best.pth" in run(*evaluate)


def test_the_printed_lora_fine_tune():
    namespace = {}
    exec(PRINTED[3][1], namespace)
    low, high = namespace["low"], namespace["high"]
    before, after = ((load(name)(low) - high).abs().mean() for name in ("tiny-x4", "tuned.pth"))
    assert after < 0.99 * before
