"""`haat install-basicsr`: BasicSR's last release, whose `setup.py` fails since Python 3.13.

Only its packaging is mended. The library's code is installed as it was released.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .console import show
from .errors import UserError
from .plugin import has_basicsr

VERSION = "1.4.2"
PIP = [sys.executable, "-m", "pip"]
REPAIRS = [
    # This reads a variable that `exec` no longer sets.
    ("setup.py", "version=get_version()", f"version='{VERSION}'"),
    # The build uses none of these, and would download a second torch.
    ("setup.py", "setup_requires=['cython', 'numpy', 'torch'],", ""),
    # The nightly builds overwrite the files of the released TensorBoard.
    ("requirements.txt", "tb-nightly", "tensorboard"),
]


def install_basicsr() -> None:
    if has_basicsr():  # it may be the user's fork
        show("BasicSR is already installed, and stays as it is")
        return
    with tempfile.TemporaryDirectory() as folder:
        source = _download(folder)
        for name, old, new in REPAIRS:
            file = source / name
            file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
        if subprocess.run([*PIP, "install", "--quiet", source]).returncode:
            raise UserError("pip could not install BasicSR; its message is above")
    show(f"Installed BasicSR {VERSION}")


def _download(folder: str) -> Path:
    """With pip, for its index and proxy settings. It fails on `setup.py`, but leaves the source."""
    command = [*PIP, "download", "--quiet", "--no-deps", "--no-binary=basicsr", "--no-clean"]
    command += ["--no-build-isolation", "--dest", folder, f"basicsr=={VERSION}"]
    pip = subprocess.run(command, env=os.environ | {"TMPDIR": folder}, stderr=subprocess.PIPE)
    for setup in Path(folder).glob("*/basicsr*/setup.py"):
        return setup.parent
    raise UserError(f"pip could not download BasicSR:\n{pip.stderr.decode(errors='replace')}")
