"""Find the HR images of a data set, and the LR images that came with them.

| HR | LR beside it |
|---|---|
| `HR/`, `GT/` | `LR/`, `LR_x4/`, `LR_bicubic/X4/`, `LRbicx4/` and the like |
| `GTmod12/` | `LRbicx4/` |
| `DIV2K_train_HR/`, `Flickr2K_HR/` | the same names with `LR_bicubic/X4/` |
| `HR_x4/`, as `haat prepare test` writes it | `LR_x4/` |
| `image_SRF_4/*_HR.png` | `image_SRF_4/*_LR.png` |
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import UserError
from ..outputs import is_network_output
from .listing import find_images, image_names, list_folder, real
from .ownership import is_prepared
from .pairing import match_names, split_mixed
from .reading import read_header

Reductions = Path | Literal["bicubic"] | None  # what --lr gives

HR_FOLDER = re.compile(r"(?P<prefix>.+[_-])?(?P<kind>HR(_x\d+)?|GT|GTmod\d+)(?P<sub>_sub)?", re.I)
LR_FOLDER = re.compile(
    r"(?P<prefix>.+[_-])?L[RQ][_-]?(?P<kind>[a-z]*?)[_-]?(x(?P<scale>\d+))?(?P<sub>_sub)?", re.I
)
MIXED_FOLDER = re.compile(r"image_SRF_(\d+)")
BICUBIC = ("bicubic", "bic", "bi")
BENCHMARKS = ("set5", "set14", "b100", "bsd100", "bsds100", "urban100", "manga109")
WAY_OUT = "name the LR folder with --lr DIR, or pass --lr bicubic for new reductions"


class DataSet(NamedTuple):
    name: str
    images: list[Path]
    reductions: dict[int, list[Path]]  # by scale, in the order of the images

    def origin(self, scale: int) -> str:
        """Where the LR images come from."""
        if scale not in self.reductions:
            return "a bicubic reduction of the HR images"
        return os.path.commonpath([path.parent for path in self.reductions[scale]]) or os.curdir

    def files(self) -> list[Path]:
        return [*self.images, *(path for paths in self.reductions.values() for path in paths)]


def find_test_set(folder: Path, scales: Sequence[int], lr: Reductions = None) -> DataSet:
    """The one set that a folder stands for. Images in its other subfolders are left out."""
    _refuse_reductions(folder)
    images, subfolders = list_folder(folder)
    choices = _hr_folders(folder, subfolders, scales, training=False)
    if images:  # a subfolder such as Trip_HR is no data set
        choices = [choice for choice in choices if not _hr_name(choice)["prefix"]]
    if len(choices) > 1:
        raise UserError(f"{folder} holds several data sets; name one: {_listed(choices)}")
    if choices:
        folder = choices[0]
    elif mixed := [name for name in subfolders if MIXED_FOLDER.fullmatch(name)]:
        fitting = [name for name in mixed if name in [f"image_SRF_{scale}" for scale in scales]]
        folder /= (fitting or mixed)[-1]
    elif not images and any(re.fullmatch(r"HR_x\d+", name) for name in subfolders):
        raise UserError(f"{folder} was not prepared for x{scales[0]}")

    names = image_names(folder)
    if not names:
        raise UserError(f"{folder}: no images directly in this folder")
    if deeper := len(find_images(folder)) - len(names):
        _note(f"{folder}: leaving out {deeper} images in subfolders")
    found = _data_set(folder, names, scales, lr)
    if not found.images:
        raise UserError(f"{folder} holds only LR images or outputs, which are no ground truth")
    return found


def find_training_sets(source: Path, scales: Sequence[int], lr: Reductions = None) -> list[DataSet]:
    """All originals in a folder and below it: no reductions, test sets or output of ours."""
    _refuse_reductions(source)
    if is_prepared(source):
        raise UserError(f"{source} was written by haat prepare; name the original images")
    found, seen, pending = [], set(), [source]
    while pending:
        folder = pending.pop()
        if real(folder) in seen:
            continue
        seen.add(real(folder))
        if folder != source and (is_prepared(folder) or folder.name.lower() in BENCHMARKS):
            _note(f"{folder}: left out, as it is prepared data or a test set")
            continue
        names, subfolders = list_folder(folder)
        if _hr_name(folder) and _lr_folders(folder):  # their subfolders mirror each other
            names = [str(path.relative_to(folder)) for path in find_images(folder)]
            subfolders = []
        if names:
            found.append(_data_set(folder, names, scales, lr))
        pending += reversed(_worth_entering(folder, subfolders, scales))
    if not any(dataset.images for dataset in found):
        raise UserError(f"{source}: no original images in this folder")
    return found


def _worth_entering(folder: Path, subfolders: list[str], scales: Sequence[int]) -> list[Path]:
    chosen = _hr_folders(folder, subfolders, scales, training=True)
    mixed = [name for name in subfolders if MIXED_FOLDER.fullmatch(name)]
    has_cropped_copies = any(name.startswith("GTmod") for name in subfolders)
    kept = []
    for name in subfolders:
        path = folder / name
        if _is_reduction(path):
            continue
        is_copy = name in mixed[:-1] or (name == "original" and has_cropped_copies)
        if is_copy or (_hr_name(path) and path not in chosen):
            _note(f"{path}: left out, as it holds copies, prepared data or test images")
        else:
            kept.append(path)
    return kept


def _data_set(folder: Path, names: list[str], scales: Sequence[int], lr: Reductions) -> DataSet:
    originals = [name for name in names if not is_network_output(folder / name)]
    if originals and len(originals) < len(names):
        _note(f"{folder}: leaving out {len(names) - len(originals)} outputs of a network")
    if originals and all(os.path.splitext(name)[0].endswith("_LR") for name in originals):
        _note(f"{folder}: left out, as its images are named as LR images")
        originals = []
    if not originals:
        return DataSet(_set_name(folder), [], {})
    high, beside = split_mixed(originals) or _split_by_scale(folder, originals)

    sources: list[tuple[Path, int | None, list[str]]] = []  # folder, scale if named, file names
    if isinstance(lr, Path):
        given = _by_scale(lr, None)
        sources = [(path, scale, _names_below(path)) for path, scale in given]
        if not any(scale in (None, *scales) for _, scale in given):
            raise UserError(f"--lr {lr}: no images at x{scales[0]} in this folder")
    elif lr is None and beside:
        sources = [(folder, None, beside)]
    elif lr is None:
        sources = [(path, scale, _names_below(path)) for path, scale in _chosen(folder, scales)]

    reductions = {}
    for path, named, low in sources:
        try:
            for scale in [named] if named else _measured_scales(folder, high[0], path, low, scales):
                if scale in scales:
                    matched = match_names(high, low, scale, (folder, path))
                    reductions[scale] = [path / name for name in matched]
        except UserError as error:
            raise UserError(f"{error}; {WAY_OUT}") from error
    return DataSet(_set_name(folder), [folder / name for name in high], reductions)


def _split_by_scale(folder: Path, names: list[str]) -> tuple[list[str], list[str]]:
    """Take a smaller `babyx4.png` beside `baby.png` for its reduction."""
    by_stem, low = {os.path.splitext(name)[0]: name for name in names}, []
    for stem, name in by_stem.items():
        match = re.fullmatch(r"(.+?)_?x([2-8])", stem)
        if match and match[1] in by_stem:
            widths = [read_header(folder / each).width for each in (by_stem[match[1]], name)]
            if widths[0] // int(match[2]) == widths[1]:
                low.append(name)
    return sorted(set(names) - set(low)), low


def _measured_scales(
    folder: Path, first: str, lr_folder: Path, low: list[str], scales: Sequence[int]
) -> list[int]:
    """The scales in an LR folder whose name gives none, from the first HR image's partners."""
    found, problem = [], None
    for scale in scales:
        try:
            (name,) = match_names([first], low, scale, (folder, lr_folder))
        except UserError as error:
            problem = problem or error
            continue
        large, small = read_header(folder / first), read_header(lr_folder / name)
        if large.width // scale == small.width:
            found.append(scale)
        else:
            problem = UserError(
                f"{lr_folder / name} is {large.width / small.width:.3g} times smaller than its HR "
                f"image, not {' or '.join(map(str, scales))}"
            )
    if not found:
        raise problem or UserError("no scale was given")
    return found


def _hr_name(folder: Path) -> dict[str, str]:
    match = HR_FOLDER.fullmatch(Path(os.path.abspath(folder)).name)
    return {key: value.lower() for key, value in match.groupdict("").items()} if match else {}


def _hr_folders(
    folder: Path, subfolders: list[str], scales: Sequence[int], training: bool
) -> list[Path]:
    """Of the subfolders that hold HR images, the best of each set."""

    def rank(path: Path) -> tuple[bool, ...]:
        name = _hr_name(path)
        has_pairs = any(scale in (None, *scales) for _, scale, _ in _lr_folders(path))
        return bool(name["sub"]), name["kind"] not in cropped, not has_pairs, name["kind"] != "hr"

    # HR_x4 is cropped for one scale, so it serves just that one.
    cropped = [f"hr_x{scales[0]}"] if len(scales) == 1 and not training else []
    sets: dict[str, list[Path]] = {}
    for path in (folder / name for name in subfolders):
        name = _hr_name(path)
        if name and (name["kind"] in cropped or not name["kind"].startswith("hr_x")):
            sets.setdefault(name["prefix"], []).append(path)
    wrong_split = re.compile("valid|test" if training else "train")
    suitable = [prefix for prefix in sets if not wrong_split.search(prefix)] or list(sets)
    return [min(sets[prefix], key=rank) for prefix in suitable]


def _lr_folders(hr_folder: Path) -> list[tuple[Path, int | None, str]]:
    """The LR folders beside an HR folder: each with its scale, if named, and its kind."""
    if not (own := _hr_name(hr_folder)):
        return []
    parent = hr_folder / os.pardir if hr_folder.name in ("", os.pardir) else hr_folder.parent
    siblings, found = list_folder(parent)[1], []
    kinds = [_hr_name(parent / name).get("kind", "") for name in siblings]
    for name in siblings:
        match = LR_FOLDER.fullmatch(name)
        if not match or (match["prefix"] or "").lower() != own["prefix"]:
            continue
        kind, named_scale = match["kind"].lower(), int(match["scale"]) if match["scale"] else None
        if not kind and f"hr_x{named_scale}" in kinds:
            belongs = own["kind"] == f"hr_x{named_scale}"
        elif kind == "bic" and any(each.startswith("gtmod") for each in kinds):
            belongs = own["kind"].startswith("gtmod")
        else:
            is_main = own["kind"] == "hr" or "hr" not in kinds
            belongs = is_main and not own["kind"].startswith("hr_x")
        if not belongs:
            continue
        for path, scale in _by_scale(parent / name, named_scale):
            if path.name.endswith("_sub") == bool(own["sub"]):
                found.append((path, scale, kind))
    return found


def _by_scale(folder: Path, scale: int | None) -> list[tuple[Path, int | None]]:
    """A folder's X2, X3 and X4, or else the folder itself if it has images."""
    matches = (re.fullmatch(r"[Xx](\d+)(_sub)?", name) for name in list_folder(folder)[1])
    scaled: list[tuple[Path, int | None]] = [(folder / m[0], int(m[1])) for m in matches if m]
    return scaled or ([(folder, scale)] if find_images(folder) else [])


def _chosen(hr_folder: Path, scales: Sequence[int]) -> list[tuple[Path, int | None]]:
    """One LR folder for each scale. DIV2K's bicubic track goes before its others."""
    folders, chosen = _lr_folders(hr_folder), {}
    for scale in scales:
        fitting = [entry for entry in folders if entry[1] in (scale, None)]
        if _hr_name(hr_folder).get("prefix"):
            fitting = [entry for entry in fitting if entry[2] in BICUBIC] or fitting
        if len(fitting) > 1:
            rivals = _listed([path for path, _, _ in fitting])
            raise UserError(f"{hr_folder} has several sets of LR images: {rivals}; {WAY_OUT}")
        chosen.update({path: named_scale for path, named_scale, _ in fitting})
    return list(chosen.items())


def _is_reduction(folder: Path) -> bool:
    """By its name. One that is just called LR, say for Lightroom, needs an HR one beside it."""
    folder = Path(os.path.abspath(folder))
    if re.fullmatch(r"[Xx]\d+(_sub)?", folder.name):
        folder = folder.parent
    if not (match := LR_FOLDER.fullmatch(folder.name)):
        return False
    if match["scale"] or match["kind"].lower() in (*BICUBIC, "unknown"):
        return True
    prefixes = [_hr_name(Path(name)).get("prefix") for name in list_folder(folder.parent)[1]]
    return (match["prefix"] or "").lower() in prefixes


def _refuse_reductions(folder: Path) -> None:
    if folder.is_dir() and _is_reduction(folder):
        raise UserError(f"{folder} holds LR images, by its name; give the HR folder or its parent")


def _names_below(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in find_images(folder)]


def _set_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    if match := HR_FOLDER.fullmatch(folder.name):
        return match["prefix"][:-1] if match["prefix"] else folder.parent.name
    return folder.parent.name if MIXED_FOLDER.fullmatch(folder.name) else folder.name


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths))


def _note(text: str) -> None:
    print(text, file=sys.stderr)
