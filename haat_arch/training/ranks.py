"""Join the processes that a launcher started, and pass values between them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..devices import pick_device
from ..errors import UserError
from .recipe import Recipe


@dataclass(frozen=True)
class World:
    """This process among the others."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group, through which hosts talk without waiting for their GPUs
    launcher_pid: int | None = None

    @property
    def is_launched(self) -> bool:
        return self.hosts is not None

    @property
    def is_orphaned(self) -> bool:
        """torchrun's ranks outlive it if it is killed."""
        return self.launcher_pid is not None and os.getppid() != self.launcher_pid

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.is_launched:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def anyone(self, flag: bool) -> bool:
        if not self.is_launched:
            return flag
        count = torch.tensor([int(flag)])
        dist.all_reduce(count, group=self.hosts)
        return bool(count)

    def from_first[Value](self, function: Callable[[], Value]) -> Value:
        """Call a function on rank 0 alone. Every rank gets its result, or its UserError."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function()
            except UserError as error:
                outcome = error
        if isinstance(outcome := self.gather(outcome)[0], UserError):
            raise outcome
        return outcome

    def average(self, values: torch.Tensor) -> torch.Tensor:
        """The mean over the ranks, in place and on the device."""
        if self.is_launched:
            dist.all_reduce(values)
            values /= self.size
        return values


def under_launcher() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def count_gpus(recipe: Recipe, training: bool) -> int:
    """The GPUs of this machine that the recipe asks for. A test makes do with what there is."""
    wanted, present = recipe.general.num_gpu, torch.cuda.device_count()
    if wanted == "auto":
        return present
    if wanted and training and pick_device().type == "cpu":
        raise UserError(f"num_gpu is {wanted} but there is no GPU; set it to auto or 0")
    return min(wanted, present)


@contextmanager
def joined(recipe: Recipe, launcher: str, training: bool) -> Iterator[World]:
    """torchrun is recognised unasked."""
    if launcher == "slurm":
        _environment_from_slurm(recipe.dist_params.port)
    if launcher == "pytorch" and not under_launcher():
        raise UserError("--launcher pytorch needs torchrun: torchrun ... -m haat_arch train ...")
    gpus, device = count_gpus(recipe, training), torch.device("cpu")
    if not under_launcher():
        yield World(device if recipe.general.num_gpu == 0 else pick_device())
        return

    launcher_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    if gpus:
        local, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local >= present and launcher != "slurm":
            raise UserError(f"process {local + 1} of this node has no GPU; there are {present}")
        device = torch.device("cuda", local % present)  # Slurm may show each task only its own
        torch.cuda.set_device(device)
    dist.init_process_group(recipe.dist_params.backend if gpus else "gloo")
    hosts = dist.new_group(backend="gloo") if gpus else dist.group.WORLD
    world = World(device, dist.get_rank(), dist.get_world_size(), hosts, launcher_pid)
    yield world
    world.anyone(False)  # none leaves while rank 0 still saves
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
