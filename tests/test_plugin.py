"""Importing beside BasicSR, and the one file in other frameworks."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from haat_arch import load
from tests.helpers import ROOT, finish, python, start
from tests.training.runs import log, write_pairs, write_recipe

ARCH = ROOT / "haat_arch" / "haat_arch.py"
WHERE = "from basicsr.utils.registry import ARCH_REGISTRY as r; print(r.get('HAAT').__module__)"
ALIAS = (
    "import sys, torchvision.transforms.functional as f;"
    "sys.modules['torchvision.transforms.functional_tensor'] = f"
)


@pytest.mark.parametrize("first", ["import haat_arch", f"{ALIAS}; import basicsr, haat_arch"])
def test_either_order_of_imports(first):
    assert python("-c", f"{first}; {WHERE}").endswith("haat_arch.haat_arch\n")


def test_help_needs_no_torch_and_inference_no_basicsr():
    script = """
import sys, contextlib, haat_arch.cli
with contextlib.suppress(SystemExit):
    haat_arch.cli.main(["--help"])
assert not {"torch", "numpy"} & set(sys.modules)
import numpy, haat_arch.inference.batch
print(haat_arch.upscale(numpy.zeros((2, 3), "u1"), haat_arch.HAAT(num_groups=1)).shape)
assert "basicsr" not in sys.modules"""
    assert python("-c", script).endswith("(8, 12)\n")


def test_without_basicsr_training_says_what_to_do():
    script = "import sys, haat_arch.cli as c; sys.modules['basicsr'] = None; sys.exit(c.main())"
    output = finish(start("-c", script, "train", "-opt", "a.yml"), 1)
    assert "haat install-basicsr" in output and "Traceback" not in output


def test_the_file_alone_trains_in_a_fork(haat):
    shutil.copytree(Path(importlib.util.find_spec("basicsr").origin).parent, "basicsr")
    shutil.copy(ARCH, "basicsr/archs")
    assert python("-c", f"import haat_arch; {WHERE}").endswith("basicsr.archs.haat_arch\n")

    broken = Path("basicsr/data/degradations.py")  # the repair that every fork has made
    broken.write_text(broken.read_text().replace("functional_tensor", "functional"))
    write_pairs(Path("train"), 8)
    write_pairs(Path("val"), 1)
    python("-m", "basicsr.train", "-opt", write_recipe("recipe.yml"))
    assert load("experiments/run/models/net_g_latest.pth").grid_region == 8

    haat("train", "-opt", "recipe.yml", "--auto_resume", "--force_yml", "train:total_iter=7")
    assert "Resuming at step 6" in log()


REGISTRY = """
class Registry:
    _obj_map = {}
    def register(self):
        def add(cls):
            name = cls.__name__.lower() if "traiNNer" in __name__ else cls.__name__
            assert name not in self._obj_map
            self._obj_map[name] = cls
        return add
ARCH_REGISTRY = Registry()
"""


def test_other_hosts_and_none():
    for host, folder in ("traiNNer", "archs"), ("neosr", "archs"), ("basicsr", "models"):
        for part in folder, "utils":
            Path(host, part).mkdir(parents=True)
        Path(host, "__init__.py").touch()
        shutil.copy(ARCH, Path(host, folder))
        if host != "basicsr":  # a fork of that name with no registry
            Path(host, "utils/registry.py").write_text(REGISTRY)
    Path("neosr/archs/arch_util.py").write_text("def net_opt(): return 2, True")
    shutil.copy(ARCH, "alone.py")
    script = """
import sys, torch, alone, basicsr.models.haat_arch
assert "haat_arch" not in sys.modules
import neosr.archs.haat_arch
entries = sys.modules["neosr.utils.registry"].ARCH_REGISTRY._obj_map
assert entries["HAAT"](num_groups=1).upscale == 2
print({name: cls.__module__ for name, cls in entries.items()})
import traiNNer, haat_arch.haat_arch, traiNNer.archs.haat_arch
found = sys.modules["traiNNer.utils.registry"].ARCH_REGISTRY._obj_map["haat"]
print(found.__module__, list(found(scale=3, num_groups=1)(torch.rand(1, 3, 16, 16)).shape))"""
    assert python("-c", script).splitlines()[-2:] == [
        "{'HAAT': 'neosr.archs.haat_arch'}",
        "traiNNer.archs.haat_arch [1, 3, 48, 48]",
    ]
