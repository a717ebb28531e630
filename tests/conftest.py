import logging
import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and compare bits across processes
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

import pytest
import torch

from haat_arch.cli import main


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def haat(capfd):
    """Run a command in this process. It must succeed, or fail with all the given words."""

    def run(*arguments, fails=None):
        for handler in logging.getLogger("basicsr").handlers:
            handler.stream = sys.stderr  # BasicSR holds on to that of an earlier test
        code = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert code == (0 if fails is None else 1), out + err
        for words in [fails] if isinstance(fails, str) else fails or ():
            assert words in err
        assert "Traceback" not in err
        return out if fails is None else err

    return run
