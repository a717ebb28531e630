import subprocess
import sys

import numpy as np

from haat_arch.data.drawings import drawing
from tests.helpers import read_rgb


def test_a_drawing_follows_from_its_number():
    pictures = [drawing(number) for number in range(6)]
    assert np.array_equal(drawing(4), pictures[4])
    assert len({picture.tobytes() for picture in pictures}) == 6
    for picture in pictures:
        steps = np.abs(np.diff(picture.astype(int), axis=1)).max(2)
        assert (steps == 0).mean() > 0.5 and steps.max() > 60  # flat, with sharp edges


def test_the_command_writes_only_a_new_folder(tmp_path):
    command = [sys.executable, "-m", "haat_arch.data.drawings", tmp_path / "new", "--count", "2"]
    subprocess.run(command, check=True)
    assert np.array_equal(read_rgb(tmp_path / "new" / "drawing_0001.png"), drawing(1))
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "new" in again.stderr and "Traceback" not in again.stderr
