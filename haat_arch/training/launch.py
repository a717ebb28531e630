"""Start one process for each GPU, through the launcher behind torchrun."""

from __future__ import annotations

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ..errors import Stopped, UserError
from ..parallel import cores

STOPPED = "Stopped; continue with --auto_resume"


def launch(processes: int, argv: Sequence[str]) -> None:
    """Run this command again as that many ranks, and wait for them."""
    print(f"Starting {processes} processes, one for each GPU", file=sys.stderr)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(cores() // processes, 4))))
    # The ranks say what went wrong. The launcher would bury that under its own reports.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic."):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    # Not -m, with which a haat_arch.py in the working directory would take the package's place.
    script = "import sys; del sys.path[0]; from haat_arch.cli import main; sys.exit(main())"
    try:
        elastic_launch(config, sys.executable)("-u", "-c", script, *argv)
    except SignalException as error:
        raise Stopped(STOPPED, error.sigval) from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode - 128 in (signal.SIGINT, signal.SIGTERM):
            raise Stopped(STOPPED, failure.exitcode - 128) from None
        raise UserError(f"process {rank} ended with the code {failure.exitcode}") from None
