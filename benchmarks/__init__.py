"""Speed, memory and device checks. Run each as `python -m benchmarks.NAME`."""

import importlib.util
import sys

# The network's benchmarks run from a bare checkout too: leave out the plugin's import hooks there.
if not importlib.util.find_spec("wrapt") and (_spec := importlib.util.find_spec("haat_arch")):
    sys.modules["haat_arch"] = importlib.util.module_from_spec(_spec)
