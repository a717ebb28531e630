"""A run's folder: where to start from, and what to save, keep and prune."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from basicsr.utils.misc import mkdir_and_rename

from ..checkpoint.files import read_file, write_file
from ..data.listing import real
from ..errors import UserError
from ..files import PARTIAL, exclusive
from .model import ManagedModel
from .run import Run
from .schema import direction_of
from .state import FORMAT_VERSION, LaterFormat, Progress, read_state, weight_files


def numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The files whose names match a pattern with a step in it, by step."""
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


class RunFolder:
    """`experiments/<name>`. Only rank 0 uses it."""

    def __init__(self, run: Run) -> None:
        self.run, self.recipe, self.notes = run, run.recipe, list[str]()
        self.best = run.models / "net_g_best.pth"

    def saved_states(self) -> list[tuple[int, Path]]:
        return numbered(self.run.states, r"(\d+)\.state")

    @contextmanager
    def claimed(self, auto_resume: bool, debug: bool) -> Iterator[Path | None]:
        """Hold the folder, and give the state to resume from, if any."""
        folder = self.run.folder
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive(folder):
            state = self._starting_state(auto_resume, debug)
            if state or not any(self.run.models.glob("*.pth")):
                for leftover in folder.glob(f"*/.*{PARTIAL}"):
                    leftover.unlink()
                yield state
                return
            start = self.recipe.path.pretrain_network_g
            if start and real(folder) in real(start).parents:
                raise UserError(f"{start} lies in this run's own folder; choose another name")
            mkdir_and_rename(str(folder))
        with self.claimed(auto_resume, debug) as state:
            yield state

    def _starting_state(self, auto_resume: bool, debug: bool) -> Path | None:
        folder, states, named = self.run.folder, self.saved_states(), self.recipe.path.resume_state
        if auto_resume and states:
            return self._newest_whole_state(states)

        if named:
            steps = [step for step, _ in states + numbered(self.run.models, r"net_\w+_(\d+)\.pth")]
            step = read_state(self.recipe, Path(named))["iter"]
            if steps and not (self._is_own(named) and max(steps) <= step):
                raise UserError(
                    f"{folder} has checkpoints, up to step {max(steps)}, that resuming from "
                    f"{named} would overwrite; choose another name"
                )
            return Path(named)
        if (states or any(self.run.models.glob("*.pth"))) and not (auto_resume or debug):
            raise UserError(
                f"{folder} already has checkpoints; "
                "continue it with --auto_resume, or choose another name"
            )
        return None

    def _is_own(self, state: str) -> bool:
        return real(state).parent == real(self.run.states)

    def _newest_whole_state(self, states: list[tuple[int, Path]]) -> Path:
        for _, path in reversed(states):
            try:
                progress = Progress.of(read_state(self.recipe, path))
            except LaterFormat:
                raise
            except UserError as error:
                self.notes.append(f"Cannot resume from {path.name}: {error}")
            else:
                self._require_descent(path, progress)
                return path
        raise UserError(f"no training state in {self.run.states} is whole. {self.notes[-1]}")

    def _require_descent(self, newest: Path, progress: Progress) -> None:
        """`resume_state` may stay beside --auto_resume, if the newest state came from it."""
        named = self.recipe.path.resume_state
        if not named or real(named) == real(newest):
            return
        is_unrecorded = progress.named_state is None and not self._is_own(named)
        if progress.named_state != named and not is_unrecorded:
            raise UserError(
                f"path:resume_state names {named}, but --auto_resume finds {newest}, which does "
                "not come from it. Remove one of the two, or choose another name"
            )
        self.notes.append(f"Resuming from {newest}, which is newer than path:resume_state")

    def save(self, model: ManagedModel, epoch: int, progress: Progress) -> None:
        """Write the weights and then the state, whose presence marks the save as complete."""
        model.save(epoch, progress.iter)
        state = {
            **dataclasses.asdict(progress),
            "format": FORMAT_VERSION,
            "epoch": epoch,
            "optimizers": [optimizer.state_dict() for optimizer in model.optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in model.schedulers],
        }
        write_file(state, self.run.states / f"{progress.iter}.state")
        self.prune(progress)

    def prune(self, progress: Progress) -> None:
        """Keep the newest few, the last one known to be good, and the one that the recipe names."""
        keep, named = self.recipe.logger.keep_checkpoints, self.recipe.path.resume_state
        if keep is None:
            return
        states = [(step, path) for step, path in self.saved_states() if step <= progress.iter]
        for step, path in states[:-keep]:
            if step != progress.good_step and not (named and real(named) == real(path)):
                for file in path, *weight_files(self.recipe, path, step).values():
                    file.unlink(missing_ok=True)

    def keep_if_best(self, model: ManagedModel, step: int, dataset: Any, value: float) -> None:
        """The record lives in the best checkpoint itself, so the two cannot disagree."""
        if math.isnan(value) or not self.recipe.val.metrics:
            return
        metric = next(iter(self.recipe.val.metrics.values()))
        measure = {
            "dataset": dataset.opt["name"],
            "metric": dict(metric),
            "images": _images(dataset),
        }
        if self.best.exists():
            record = self._record()
            if any(record.get(key) != own for key, own in measure.items()):
                self._set_best_aside(record.get("iter", "other"))
            else:
                gain = value - record["value"]
                if (-gain if direction_of(metric) == "lower" else gain) <= 0:
                    return
        contents = model.checkpoint(model.generators(), "g")
        write_file({**contents, "best": {**measure, "value": value, "iter": step}}, self.best)

    def _record(self) -> dict[str, Any]:
        try:
            return read_file(self.best).get("best", {})
        except UserError:  # a damaged file holds no record
            return {}

    def _set_best_aside(self, step: object) -> None:
        stems = (f"net_g_best_at{step}" + "_" * again for again in itertools.count())
        self.best.rename(next(p for p in map(self.best.with_stem, stems) if not p.exists()))


def _images(dataset: Any) -> Any:
    """Something that changes when the images do."""
    if hasattr(dataset, "fingerprint"):
        return [dataset.fingerprint, dataset.levels.peak]
    roots = (dataset.opt.get(key) for key in ("dataroot_gt", "dataroot_lq"))
    files = [path for root in roots if isinstance(root, str) for path in Path(root).rglob("*")]
    return [len(dataset), sum(path.stat().st_size for path in files if path.is_file())]
