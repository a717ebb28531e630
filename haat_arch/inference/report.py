"""Scores as plain text or JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from .evaluate import BICUBIC, Result
from .scoring import Lead, Scores, mean

# Table 1 of the HAAT paper: PSNR and SSIM on Set5, then on Set14.
TABLE_1: dict[int, dict[str, tuple[float, ...]]] = {
    2: {
        "HAAT": (38.74, 0.9645, 34.97, 0.9287),
        "DRCT": (38.72, 0.9646, 34.96, 0.9287),
        "HAT": (38.63, 0.9630, 34.86, 0.9274),
        "SwinIR": (38.42, 0.9623, 34.46, 0.9250),
    },
    3: {
        "HAAT": (35.17, 0.9336, 31.23, 0.8569),
        "DRCT": (35.15, 0.9333, 31.22, 0.8569),
        "HAT": (35.07, 0.9329, 31.08, 0.8555),
        "SwinIR": (34.97, 0.9318, 30.93, 0.8534),
    },
    4: {
        "HAAT": (33.12, 0.9062, 29.32, 0.7983),
        "DRCT": (33.09, 0.9061, 29.32, 0.7982),
        "HAT": (33.04, 0.9056, 29.23, 0.7973),
        "SwinIR": (32.92, 0.9044, 29.09, 0.7950),
    },
}
KEYS = ("psnr_y", "ssim_y", "psnr_rgb", "ssim_rgb")


def quoted(result: Result) -> dict[str, tuple[float, ...]]:
    """The paper's figures, if this is the whole of Set5 or Set14."""
    at = {("set5", 5): 0, ("set14", 14): 2}.get((result.own_name.lower(), result.size))
    if at is None:
        return {}
    return {name: row[at : at + 2] for name, row in TABLE_1.get(result.scale, {}).items()}


def lead_over(result: Result, rival: str) -> Lead:
    return Lead.of(result.scores[result.model], result.scores[rival], f"psnr_{result.protocol}")


def source_of(result: Result) -> str:
    return f"LR from {result.lr}; peak {result.peak:g}"


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)


def as_text(results: Sequence[Result], per_image: bool = False) -> str:
    return "\n\n".join(_text(result, per_image) for result in results)


def _text(result: Result, per_image: bool) -> str:
    def cells(scores: Scores) -> list[str]:
        return [f"{scores[k]:.{3 if 'psnr' in k else 4}f}" if k in scores else "-" for k in KEYS]

    rows = [("", ["PSNR", "SSIM", "PSNR", "SSIM"])]
    for label, images in result.scores.items():
        if per_image and (label != BICUBIC or label == result.model):
            rows += [(f"  {name}", cells(scores)) for name, scores in images.items()]
        rows.append((label, cells(mean(images))))
    for name, (psnr, ssim) in quoted(result).items():
        rows.append((f"{name} (quoted from Table 1)", [f"{psnr:.2f} ", f"{ssim:.4f}", "-", "-"]))

    title = f"{result.dataset} x{result.scale}, {result.size} images"
    width = max(len(title), *(len(name) for name, _ in rows))
    every_channel = "RGB" if result.protocol == "y" else "All"
    protocols = f"Y, border {result.scale}", f"{every_channel}, border {2 * result.scale}"
    lines = [title.ljust(width) + "".join(text.rjust(18) for text in protocols)]
    lines += [name.ljust(width) + "".join(cell.rjust(9) for cell in row) for name, row in rows]
    for rival in result.rivals:
        lead = lead_over(result, rival)
        lines.append(
            f"Lead over {rival}: {lead.mean:+.3f} dB (95% interval {lead.low:+.3f} to "
            f"{lead.high:+.3f}), {lead.won:.0%} of the images won"
        )
    return "\n".join(map(printable, [*lines, source_of(result)]))


def as_json(results: Sequence[Result], per_image: bool = False) -> str:
    def numbers(values: dict[str, float], keys: Sequence[str] = KEYS) -> dict[str, float | None]:
        # JSON has no infinity.
        return {k: values[k] if math.isfinite(values.get(k, math.nan)) else None for k in keys}

    def model(result: Result, label: str) -> dict[str, Any]:
        images = result.scores[label]
        entry: dict[str, Any] = {"model": label, **numbers(mean(images))}
        if label != result.model:
            entry["lead"] = numbers(lead_over(result, label)._asdict(), Lead._fields)
        if per_image:
            entry["images"] = [{"name": name, **numbers(each)} for name, each in images.items()]
        return entry

    objects = [
        {
            "dataset": result.dataset,
            "scale": result.scale,
            "count": result.size,
            "lr": result.lr,
            "peak": result.peak,
            **model(result, result.model),
            "bicubic": numbers(mean(result.scores[BICUBIC])),
            "against": [model(result, rival) for rival in result.rivals],
            "quoted": {k: dict(zip(KEYS, v, strict=False)) for k, v in quoted(result).items()},
        }
        for result in results
    ]
    return json.dumps(objects, indent=2)
