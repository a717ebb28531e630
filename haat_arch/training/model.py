"""What we put in front of any BasicSR model: its device, its files, its rates and its EMA."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from basicsr.models.base_model import BaseModel
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ..checkpoint.files import write_file
from ..checkpoint.weights import checkpoint_of
from ..errors import UserError, first_line
from .optimizers import build_optimizer
from .run import Run
from .schema import registered_model
from .weights import load_weights


def make_model(run: Run, resuming: bool = False) -> ManagedModel:
    """The recipe's model. When `resuming`, its networks are left for the caller to fill."""
    name, opt = run.recipe.general.model_type, run.model_options()
    stock = registered_model(name)
    if resuming:
        for label in run.recipe.networks:
            opt["path"].pop(f"pretrain_network_{label}", None)
    try:
        return type(stock.__name__, (ManagedModel, stock), {"stock": stock})(run, opt)
    except UserError:
        raise
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        reason = f"the option {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"cannot build {name}: {first_line(reason)}") from error


def running_statistics(net: nn.Module) -> list[Tensor]:
    """Batch normalisation's buffers, which a forward pass changes."""
    tracking = (m for m in net.modules() if getattr(m, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


class CudaMeans(TorchFunctionMode):
    """Makes `.cuda()` move to another device. The Real-ESRGAN models call it on any machine."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.cuda:
            return args[0].to(self.device)
        return function(*args, **(kwargs or {}))


class ManagedModel(BaseModel):
    stock: type  # the class that the recipe names

    def __init__(self, run: Run, opt: dict[str, Any]) -> None:
        self.run = run
        self.networks: list[nn.Module] = []  # bare, without DistributedDataParallel
        self.statistics: list[Tensor] = []
        self.scheduled_rates: list[list[float]] = []
        self.ema_pairs: tuple[list[Tensor], list[Tensor]] | None = None
        self.wanted_decay: float | None = None
        with self._any_device():
            super().__init__(opt)

    @property
    def device(self) -> torch.device:
        return self.run.device

    @device.setter
    def device(self, _: torch.device) -> None:
        """BasicSR knows only 'cuda' and 'cpu'."""

    def inherits(self, name: str, *bases: type) -> bool:
        """Whether the recipe's class has a method as one of these classes has it."""
        return any(getattr(self.stock, name, None) is getattr(base, name) for base in bases)

    def _any_device(self) -> contextlib.AbstractContextManager:
        if self.device.type == "cuda" or self.stock is SRModel:
            return contextlib.nullcontext()
        return CudaMeans(self.device)

    def feed_data(self, data: dict[str, Any]) -> None:
        ahead = self.device.type == "cuda"  # the host need not wait for the copy
        moved = {
            key: value.to(self.device, non_blocking=ahead) if torch.is_tensor(value) else value
            for key, value in data.items()
        }
        with self._any_device():
            super().feed_data(moved)

    def model_to_device(self, net: nn.Module) -> nn.Module:
        self.networks.append(net.to(self.device))
        self.statistics += running_statistics(net)
        if not (self.run.world.is_launched and self.is_train):
            return net
        accepted = inspect.signature(DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers"
        settings: dict[str, Any] = {name: bool(running_statistics(net))}
        unused = self.run.recipe.general.find_unused_parameters
        return DistributedDataParallel(net, find_unused_parameters=unused, **settings)

    def print_network(self, net: nn.Module) -> None:
        count = sum(p.numel() for p in net.parameters())
        get_root_logger().info(f"{type(self.get_bare_model(net)).__name__}: {count:,} parameters")

    # Files

    def generators(self) -> dict[str, nn.Module]:
        """By the key that each has in a checkpoint."""
        nets = {"params": self.net_g, "params_ema": getattr(self, "net_g_ema", None)}
        return {key: self.get_bare_model(net) for key, net in nets.items() if net is not None}

    def load_network(
        self, net: nn.Module, load_path: str, strict: bool = True, param_key: str = "params"
    ) -> None:
        if net is getattr(self, "net_g_ema", None):
            self.model_ema(0)  # the generator's start, with the layers that were new in it
            return
        blueprint = self.run.recipe.networks["g"] if net is getattr(self, "net_g", None) else None
        # Scoring an upsampler that was never trained would mislead, so tests do not rescale.
        load_weights(
            self.get_bare_model(net), blueprint, load_path, param_key, strict, self.is_train
        )

    def save_network(
        self, net: Any, net_label: str, current_iter: int | str, param_key: Any = "params"
    ) -> None:
        nets, keys = (net, param_key) if isinstance(net, list) else ([net], [param_key])
        contents = self.checkpoint(
            dict(zip(keys, nets, strict=True)), net_label.removeprefix("net_")
        )
        name = f"{net_label}_{'latest' if current_iter == -1 else current_iter}.pth"
        write_file(contents, self.run.models / name)

    def checkpoint(self, nets: Mapping[str, nn.Module], label: str) -> dict[str, Any]:
        bare = {key: self.get_bare_model(net) for key, net in nets.items()}
        return checkpoint_of(bare, self.run.recipe.networks.get(label))

    def save_training_state(self, epoch: int, current_iter: int) -> None:
        """The run's folder writes the state, after the weights."""

    # Learning

    def get_optimizer(
        self, optim_type: str, params: Iterable[nn.Parameter], lr: float, **settings: Any
    ) -> torch.optim.Optimizer:
        return build_optimizer(optim_type, params, self.networks, lr=lr, **settings)

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        """Warm-up scales the schedule. BasicSR's replaces it, and never reaches the full rate."""
        self._set_lr(self.scheduled_rates)
        super().update_learning_rate(current_iter)
        self.scheduled_rates = []
        if current_iter < warmup_iter:
            rates = [[group["lr"] for group in o.param_groups] for o in self.optimizers]
            self._set_lr([[rate * current_iter / warmup_iter for rate in own] for own in rates])
            self.scheduled_rates = rates

    def model_ema(self, decay: float = 0.999) -> None:
        if decay == 0:
            self.net_g_ema.load_state_dict(self.get_bare_model(self.net_g).state_dict())
        else:
            self.wanted_decay = decay  # for the end of the step, as that may yet be undone

    @torch.no_grad()
    def move_ema(self, share: float | Tensor) -> None:
        """Move the EMA network a share of the way to the generator."""
        net = self.get_bare_model(self.net_g)
        if self.ema_pairs is None:
            self.ema_pairs = list(self.net_g_ema.parameters()), list(net.parameters())
        averages, weights = self.ema_pairs
        if isinstance(share, Tensor):  # the host does not know yet whether the step counted
            distances = torch._foreach_sub(weights, averages)
            torch._foreach_mul_(distances, share)
            torch._foreach_add_(averages, distances)
        else:
            torch._foreach_lerp_(averages, weights, share)
        if self.statistics and (own := running_statistics(net)):
            torch._foreach_copy_(running_statistics(self.net_g_ema), own)
