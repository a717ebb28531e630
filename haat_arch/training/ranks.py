"""Join the processes that torchrun or Slurm started, and pass values between them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import UserError
from ..option_file import Options

Value = TypeVar("Value")


@contextmanager
def joined(opt: Options, launcher: str) -> Iterator[None]:
    """Set `dist`, `rank` and `world_size` in the options. torchrun is recognised unasked."""
    if launcher == "slurm":
        _environment_from_slurm(opt["dist_params"].get("port"))
    under_launcher = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    if launcher == "pytorch" and not under_launcher:
        raise UserError("--launcher pytorch needs torchrun: torchrun ... -m haat_arch train ...")
    opt.update(dist=under_launcher, rank=0, world_size=1)
    if not under_launcher:
        yield
        return
    if opt["num_gpu"]:
        local, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local >= gpus and launcher != "slurm":
            raise UserError(f"process {local + 1} of this node has no GPU; there are {gpus}")
        torch.cuda.set_device(local % gpus)  # Slurm may show each task only its own
    dist.init_process_group(opt["dist_params"].get("backend", "nccl") if opt["num_gpu"] else "gloo")
    opt.update(rank=dist.get_rank(), world_size=dist.get_world_size())
    yield
    dist.barrier()
    dist.destroy_process_group()


def _environment_from_slurm(port: int | None) -> None:
    env = os.environ
    try:
        command = ["scontrol", "show", "hostname", env["SLURM_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_NTASKS"])
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"--launcher slurm needs srun and scontrol ({error})") from error
    env["LOCAL_RANK"] = env.get("SLURM_LOCALID", env["RANK"])
    env["MASTER_PORT"] = str(port or env.get("MASTER_PORT", 29500))


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def from_first(function: Callable[[], Value]) -> Value:
    """Call a function on rank 0 alone. Every rank gets its result, or its UserError."""
    outcome: Any = None
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            outcome = function()
        except UserError as error:
            outcome = error
    if isinstance(outcome := gather(outcome)[0], UserError):
        raise outcome
    return outcome


def average(values: torch.Tensor) -> list[float]:
    """The mean over the ranks, on the host. This waits for the device."""
    if dist.is_initialized():
        dist.all_reduce(values)
        values /= dist.get_world_size()
    return values.tolist()
