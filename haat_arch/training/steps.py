"""One step of training: ours for models that have SRModel's, and otherwise the model's own.

Either way a step sums its gradients over several batches, clips them, and changes nothing if a loss
or a gradient is not finite.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UserError
from .model import ManagedModel


class Report:
    """A step's losses and its gradient's norm. They travel to the host while it goes on working."""

    def __init__(self, names: Sequence[str], values: Tensor) -> None:
        self.names, self.values, self.arrived = names, values, None
        if values.is_cuda:
            self.values = values.to("cpu", non_blocking=True)
            self.arrived = torch.cuda.current_stream().record_event()
        self.figures: dict[str, float] | None = None

    def read(self) -> dict[str, float]:
        if self.figures is None:
            if self.arrived:
                self.arrived.synchronize()
            self.figures = dict(zip(self.names, self.values.tolist(), strict=True))
        return self.figures

    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.read().values()))


def make_stepper(model: ManagedModel) -> OurStep | OwnStep:
    name = model.stock.__name__
    if model.inherits("optimize_parameters", SRModel):
        get_root_logger().info(f"{name} has the usual step, so our faster one runs")
        return OurStep(model)
    get_root_logger().info(f"{name} has a step of its own, which runs as it is")
    return OwnStep(model)


def parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def clip(optimizer: Optimizer, limit: float | None) -> Tensor:
    """Apply `grad_clip`, and return the norm that the gradients had."""
    weights = parameters(optimizer)
    foreach = None if weights[0].is_mps else True
    norm = nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None], foreach=foreach)
    if limit:
        nn.utils.clip_grads_with_norm_(weights, limit, norm, foreach=foreach)
    return norm.to(weights[0].device)


class Snapshot:
    """An optimiser's weights and memory, so that its next step can be undone."""

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.known = optimizer, set(optimizer.state)
        memory = [value for state in optimizer.state.values() for value in state.values()]
        tensors = [each for each in parameters(optimizer) + memory if isinstance(each, Tensor)]
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for device in {tensor.device for tensor in tensors}:  # a few launches, not one each
            own = [tensor for tensor in tensors if tensor.device == device]
            self.pairs += zip(own, torch._foreach_mul(own, 1), strict=True)

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, before in self.pairs:
            tensor.copy_(before)
        for weight in set(self.optimizer.state) - self.known:
            del self.optimizer.state[weight]


class OurStep:
    """SRModel's losses. With fused Adam on a GPU, the host never waits for the step."""

    def __init__(self, model: ManagedModel) -> None:
        self.model, self.train = model, model.run.recipe.train
        optimizer = model.optimizer_g
        can_skip = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self.skips_on_device = can_skip and optimizer.defaults["fused"] and reads_late(model.device)

    def __call__(self, batches: Sequence[Any], step: int) -> Report:
        model, optimizer = self.model, self.model.optimizer_g
        statistics = [buffer.clone() for buffer in model.statistics]
        optimizer.zero_grad()
        shares = []
        for index, batch in enumerate(batches):
            postpone = model.run.world.is_launched and index < len(batches) - 1
            with model.net_g.no_sync() if postpone else contextlib.nullcontext():
                model.feed_data(batch)
                losses = self._losses()
                share = torch.stack(list(losses.values())) / len(batches)
                share.sum().backward()
            shares.append(share.detach())
            if self.train.cuda_graphs and index == 0 and len(batches) > 1:
                _copy_gradients(optimizer)  # the next replay overwrites a graph's outputs

        norm = clip(optimizer, self.train.grad_clip)
        values = model.run.world.average(torch.cat([torch.stack(shares).sum(0), norm[None]]))
        report, ema_share = Report([*losses, "grad_norm"], values), 1 - self.train.ema_decay
        finite = values.isfinite().all()
        for buffer, before in zip(model.statistics, statistics, strict=True):
            buffer.copy_(torch.where(finite, buffer, before))
        if self.skips_on_device:
            optimizer.found_inf = (~finite).float()  # as GradScaler does
            optimizer.grad_scale = None
            optimizer.step()
            if self.train.ema_decay:
                model.move_ema(ema_share * finite)
        elif self._step_if_finite(report) and self.train.ema_decay:
            model.move_ema(ema_share)
        return report

    def _step_if_finite(self, report: Report) -> bool:
        optimizer = self.model.optimizer_g
        if reads_late(self.model.device) and getattr(optimizer, "keeps_only_tensors", False):
            before = Snapshot(optimizer)
            optimizer.step()  # the host queues it while the device is in the backward pass
            if not report.is_finite():
                before.restore()
        elif report.is_finite():
            optimizer.step()
        return report.is_finite()

    def _losses(self) -> dict[str, Tensor]:
        model = self.model
        output = model.net_g(model.lq)
        if output.shape != model.gt.shape:
            raise UserError(
                f"network_g gives {list(output.shape)} where the data has {list(model.gt.shape)}; "
                "check its scale and channels"
            )
        losses = {}
        if model.cri_pix:
            losses["l_pix"] = model.cri_pix(output, model.gt)
        if model.cri_perceptual:
            losses["l_percep"], losses["l_style"] = model.cri_perceptual(output, model.gt)
        return {name: loss for name, loss in losses.items() if loss is not None}


def _copy_gradients(optimizer: Optimizer) -> None:
    gradients = {p: p.grad for p in parameters(optimizer) if p.grad is not None}
    copies = torch._foreach_mul(list(gradients.values()), 1)
    for weight, copy in zip(gradients, copies, strict=True):
        weight.grad = copy


def reads_late(device: torch.device) -> bool:
    """Whether the host can run ahead of the device."""
    return device.type == "cuda"


class OwnStep:
    """Calls the model's `optimize_parameters` for each batch, and steers it by its optimisers.

    An optimiser that finds no gradients does nothing. So before all but the last batch they are set
    aside, and if they are not finite they are dropped.
    """

    def __init__(self, model: ManagedModel) -> None:
        self.model, self.train = model, model.run.recipe.train
        self.batches, self.is_last, self.finite = 1, True, True
        self.sums: dict[nn.Parameter, Tensor] = {}
        self.stepped: list[Optimizer] = []  # for the present batch
        self.undo: list[Snapshot] = []
        for optimizer in model.optimizers:
            optimizer.register_step_pre_hook(self._before_step)

    def __call__(self, batches: Sequence[Any], step: int) -> Report:
        model, logs = self.model, []
        statistics = [buffer.clone() for buffer in model.statistics]
        self.batches, self.finite, self.sums, self.undo = len(batches), True, {}, []
        for index, batch in enumerate(batches):
            self.is_last, self.stepped = index == len(batches) - 1, []
            model.wanted_decay = None
            model.feed_data(batch)
            model.optimize_parameters(step)
            logs.append(model.get_current_log())

        figures = {name: sum(float(log[name]) for log in logs) / len(logs) for name in logs[0]}
        if model.run.world.anyone(not (self.finite and all(map(math.isfinite, figures.values())))):
            self._roll_back(statistics)
            figures["grad_norm"] = math.nan
        elif model.wanted_decay is not None:
            model.move_ema(1 - model.wanted_decay)
        return Report(list(figures), torch.tensor(list(figures.values()), dtype=torch.float64))

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.batches > 1:
            self._accumulate(optimizer)
        if self.is_last and self.finite and clip(optimizer, self.train.grad_clip).isfinite():
            self.undo.append(Snapshot(optimizer))  # a later loss may yet not be finite
        else:
            self.finite = self.finite and not self.is_last
            optimizer.zero_grad()

    def _accumulate(self, optimizer: Optimizer) -> None:
        if optimizer in self.stepped:
            raise UserError(
                f"{self.model.stock.__name__} steps an optimiser twice for one batch, so it cannot "
                "accumulate; make train:batch what the devices hold"
            )
        self.stepped.append(optimizer)
        for weight in parameters(optimizer):
            if weight.grad is not None:
                self.sums[weight] = self.sums.get(weight, 0) + weight.grad / self.batches
            if self.is_last:
                weight.grad = self.sums.pop(weight, None)

    @torch.no_grad()
    def _roll_back(self, statistics: list[Tensor]) -> None:
        for snapshot in reversed(self.undo):
            snapshot.restore()
        for buffer, value in zip(self.model.statistics, statistics, strict=True):
            buffer.copy_(value)
