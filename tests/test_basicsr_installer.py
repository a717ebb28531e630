"""`haat install-basicsr`, against a local stand-in with the faults of BasicSR's packaging."""

import importlib.metadata
import shutil
from pathlib import Path

import pytest

from haat_arch import basicsr_installer

SETUP = """
from setuptools import setup

def get_version():
    raise KeyError("__version__")

setup(
    name="basicsr",
    version=get_version(),
    setup_requires=['cython', 'numpy', 'torch'],
    install_requires=open("requirements.txt").read().split(),
    py_modules=["basicsr"],
)
"""


@pytest.fixture(autouse=True)
def _pip_stays_in_this_folder(monkeypatch, tmp_path):
    Path("index").mkdir()
    settings = {"NO_INDEX": 1, "FIND_LINKS": tmp_path / "index", "TARGET": tmp_path / "site"}
    settings |= {"NO_DEPS": 1, "NO_CACHE_DIR": 1, "NO_BUILD_ISOLATION": 0}  # pip reads 0 as on
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))


@pytest.fixture
def missing(monkeypatch):
    monkeypatch.setattr(basicsr_installer, "has_basicsr", lambda: False)


def test_it_mends_the_packaging_and_leaves_the_code(haat, missing):
    source = Path("basicsr-1.4.2")
    source.mkdir()
    files = {"setup.py": SETUP, "requirements.txt": "tb-nightly\ntqdm", "basicsr.py": "x = 1"}
    for name, text in files.items():
        (source / name).write_text(text)
    shutil.make_archive(f"index/{source}", "gztar", base_dir=source)
    assert "Installed BasicSR 1.4.2" in haat("install-basicsr")
    (installed,) = importlib.metadata.distributions(path=["site"])
    assert (installed.version, installed.requires) == ("1.4.2", ["tensorboard", "tqdm"])
    assert Path("site/basicsr.py").read_text() == "x = 1"


def test_a_failed_download_gives_pips_reason(haat, missing):
    haat("install-basicsr", fails=["could not download BasicSR", "No matching distribution"])


def test_an_installed_basicsr_is_left_alone(haat):
    assert "already installed" in haat("install-basicsr") and not Path("site").exists()
