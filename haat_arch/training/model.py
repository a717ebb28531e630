"""Thin subclasses of BasicSR's models: safe steps and saves for all, fast steps for SRModel."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from basicsr.models.base_model import BaseModel
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger
from basicsr.utils.registry import MODEL_REGISTRY
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import kernels
from ..checkpoint.blueprint import Blueprint
from ..checkpoint.files import write_file
from ..checkpoint.weights import checkpoint_of
from ..devices import has_fast_bf16
from ..errors import UserError, first_line
from ..option_file import Options
from . import ranks
from .optimizers import build_optimizer
from .weights import load_weights


def make_model(opt: Options) -> Reliable:
    stock = MODEL_REGISTRY.get(opt["model_type"])
    ours = FastSRModel if stock is SRModel else type(stock.__name__, (Reliable, stock), {})
    try:
        return ours(copy.deepcopy(opt))
    except UserError:
        raise
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        reason = f"the option {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"cannot build {opt['model_type']}: {first_line(reason)}") from error


def running_statistics(net: nn.Module) -> list[Tensor]:
    """Batch normalisation's buffers, which a forward pass changes."""
    tracking = (m for m in net.modules() if getattr(m, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


class Reliable(BaseModel):
    """Goes in front of any BasicSR model."""

    def __init__(self, opt: Options) -> None:
        self.networks: list[nn.Module] = []
        self.statistics: list[Tensor] = []
        self.scheduled_rates: list[list[float]] = []
        self.ema_pairs: tuple[list[Tensor], list[Tensor]] | None = None
        self.finite = True
        super().__init__(opt)

    def model_to_device(self, net: nn.Module) -> nn.Module:
        self.networks.append(net.to(self.device))
        self.statistics += running_statistics(net)
        if self.opt["train"].get("triton"):
            kernels.enable(net)
        if not self.opt["dist"]:
            return super().model_to_device(net)
        if not self.is_train:
            return net
        return DistributedDataParallel(
            net,
            find_unused_parameters=self.opt.get("find_unused_parameters", False),
            broadcast_buffers=bool(running_statistics(net)),
        )

    def print_network(self, net: nn.Module) -> None:
        count = sum(p.numel() for p in net.parameters())
        get_root_logger().info(f"{type(self.get_bare_model(net)).__name__}: {count:,} parameters")

    def load_network(
        self, net: nn.Module, load_path: str, strict: bool = True, param_key: str = "params"
    ) -> None:
        fresh = not self.opt.get("resuming")
        if fresh and net is getattr(self, "net_g_ema", None):
            self.model_ema(0)  # the generator's start, with the layers that were new in it
            return
        if fresh and net is getattr(self, "net_g", None):
            # A test or a warm start takes the weights that were validated, unless told otherwise.
            param_key = self.opt["path"].get("param_key_g", "params_ema")
        blueprint = self.blueprint("d" if net is getattr(self, "net_d", None) else "g")
        # Scoring an upsampler that was never trained would mislead, so tests do not rescale.
        rescale = self.is_train
        load_weights(self.get_bare_model(net), blueprint, load_path, param_key, strict, rescale)

    def blueprint(self, label: str) -> Blueprint:
        return Blueprint.from_options(self.opt[f"network_{label}"], self.opt["scale"])

    def save_network(
        self, net: Any, net_label: str, current_iter: int | str, param_key: Any = "params"
    ) -> None:
        nets, keys = (net, param_key) if isinstance(net, list) else ([net], [param_key])
        name = f"{net_label}_{'latest' if current_iter == -1 else current_iter}.pth"
        path = Path(self.opt["path"]["models"], name)
        write_file(self.weights(dict(zip(keys, nets, strict=True)), net_label[4:]), path)

    def weights(self, nets: dict[str, nn.Module], label: str) -> dict[str, Any]:
        bare = {key: self.get_bare_model(net) for key, net in nets.items()}
        return checkpoint_of(bare, self.blueprint(label))

    def save_training_state(self, epoch: int, current_iter: int) -> None:
        """The run's folder writes the state, after the weights."""

    def get_optimizer(
        self, optim_type: str, params: Iterable[nn.Parameter], lr: float, **settings: Any
    ) -> torch.optim.Optimizer:
        optimizer = build_optimizer(optim_type, params, self.networks, lr=lr, **settings)
        self.guard(optimizer)
        return optimizer

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """Make a step with non-finite gradients do nothing, by taking the gradients away."""

        def before_step(*_: Any) -> None:
            if not (self.finite and self.clip(optimizer).isfinite()):
                self.finite = False
                optimizer.zero_grad()

        optimizer.register_step_pre_hook(before_step)

    def clip(self, optimizer: torch.optim.Optimizer) -> Tensor:
        """Apply `grad_clip`, and return the norm that the gradients had."""
        params = [p for group in optimizer.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad for p in params if p.grad is not None], foreach=True)
        if limit := self.opt["train"].get("grad_clip"):
            nn.utils.clip_grads_with_norm_(params, limit, norm, foreach=True)
        return norm

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        """Warm-up scales the schedule. BasicSR's replaces it, and never reaches the full rate."""
        self._set_lr(self.scheduled_rates)
        super().update_learning_rate(current_iter)
        self.scheduled_rates = []
        if current_iter < warmup_iter:
            rates = [[group["lr"] for group in o.param_groups] for o in self.optimizers]
            self._set_lr([[rate * current_iter / warmup_iter for rate in own] for own in rates])
            self.scheduled_rates = rates

    @torch.no_grad()
    def model_ema(self, decay: float = 0.999) -> None:
        net, ema = self.get_bare_model(self.net_g), self.net_g_ema
        if decay == 0:
            ema.load_state_dict(net.state_dict())
        elif self.finite:
            if self.ema_pairs is None:
                self.ema_pairs = list(ema.parameters()), list(net.parameters())
            torch._foreach_lerp_(*self.ema_pairs, 1 - decay)
            if self.statistics and (own := running_statistics(net)):
                torch._foreach_copy_(running_statistics(ema), own)

    def step(self, batches: list[Any], current_iter: int, stop: bool) -> bool:
        """Take one step, or none if it is not `finite`. Returns whether any rank asked to stop."""
        self.finite, before = True, [buffer.clone() for buffer in self.statistics]
        stop = self.learn(batches, current_iter, stop)
        if before and not self.finite:
            torch._foreach_copy_(self.statistics, before)
        return stop

    def learn(self, batches: list[Any], current_iter: int, stop: bool) -> bool:
        self.feed_data(batches[0])
        self.optimize_parameters(current_iter)
        return any(ranks.gather(stop))


class FastSRModel(Reliable, SRModel):
    """SRModel with mixed precision, compilation, accumulation and one host sync a step."""

    def init_training_settings(self) -> None:
        super().init_training_settings()
        train = self.opt["train"]
        modern = has_fast_bf16(self.device)
        compilable = modern and importlib.util.find_spec("triton") is not None
        compilable &= not isinstance(self.net_g, nn.DataParallel)
        self.bf16 = modern if train.get("bf16") == "auto" else train.get("bf16", False)
        compiled = compilable if train.get("compile") == "auto" else train.get("compile", False)
        # `net_g` itself stays uncompiled, for saving and for validation at any size.
        self.forward = torch.compile(self.net_g, dynamic=False) if compiled else self.net_g
        precision = "bf16" if self.bf16 else "fp32"
        get_root_logger().info(
            f"Steps run on {self.device} in {precision}{', compiled' * compiled}"
        )

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """`learn` checks the gradients itself, together with the loss."""

    def feed_data(self, data: dict[str, Any]) -> None:
        for key in {"lq", "gt"} & data.keys():
            setattr(self, key, data[key].to(self.device, non_blocking=True))

    def losses(self) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            output = self.forward(self.lq)
        if output.shape != self.gt.shape:
            raise UserError(
                f"network_g gives {list(output.shape)} where the data has {list(self.gt.shape)}; "
                "check its scale and channels"
            )
        losses = {}
        if self.cri_pix:
            losses["l_pix"] = self.cri_pix(output.float(), self.gt)
        if self.cri_perceptual:
            losses["l_percep"], losses["l_style"] = self.cri_perceptual(output.float(), self.gt)
        return {name: loss for name, loss in losses.items() if loss is not None}

    def learn(self, batches: list[Any], current_iter: int, stop: bool) -> bool:
        self.optimizer_g.zero_grad()
        shares = []
        for batch in batches:
            alone = self.opt["dist"] and batch is not batches[-1]
            with self.net_g.no_sync() if alone else contextlib.nullcontext():
                self.feed_data(batch)
                losses = self.losses()
                share = torch.stack(list(losses.values())) / len(batches)
                share.sum().backward()
            shares.append(share.detach())

        norm = self.clip(self.optimizer_g)
        report = torch.stack([*torch.stack(shares).sum(0), norm, torch.full_like(norm, stop)])
        *values, stops = ranks.average(report)  # the step's one host sync
        self.log_dict = dict(zip([*losses, "grad_norm"], values, strict=True))
        self.finite = all(map(math.isfinite, values))
        if self.finite:
            self.optimizer_g.step()
            if self.ema_decay > 0:
                self.model_ema(self.ema_decay)
        return stops > 0
