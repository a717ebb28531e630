"""`haat convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..checkpoint.files import locate, read_file, write_file
from ..checkpoint.loading import build
from ..checkpoint.weights import checkpoint_of, pick_weights
from ..console import show
from ..errors import UserError, require_extra
from ..files import atomic_write
from ..outputs import Inputs, Stamp, claim
from .networks import Model, adapt

STAMP, MARK = Stamp("convert"), {"written_by": "haat convert"}


def convert(model: Model, out: Path, scale: int | None, add_hgab: bool, overwrite: bool) -> None:
    kind = out.suffix.lower()
    if kind not in (".pth", ".safetensors", ".onnx"):
        raise UserError(f"{out}: the name must end in .pth, .safetensors or .onnx")
    Inputs([locate(model.checkpoint)]).keep_out(out)
    claim(out, "convert", overwrite, is_ours=None if kind == ".onnx" else _was_converted(out))
    changes: dict[str, Any] = {"upscale": scale} if scale else {}
    if add_hgab:
        changes["hgab"] = True
    contents = read_file(model.checkpoint)
    weights = pick_weights(contents, model.checkpoint)
    blueprint = model.blueprint(weights, **changes)
    net = build(blueprint, weights, rescale=scale is not None)

    if kind == ".onnx":
        require_extra("onnx", "onnxscript", "onnxruntime")
        from .export import checked_onnx

        show("Exporting and checking; a full-size network takes minutes")
        data, error = checked_onnx(adapt(net, blueprint))
        with atomic_write(out) as file:
            # A field may follow a protobuf message. This is number 6, the model's doc string.
            file.write(STAMP.appended_to(data + bytes([6 << 3 | 2, len(STAMP.text(0))])))
        show(f"onnxruntime agrees with PyTorch to {error:.1e}")
    elif kind == ".safetensors":
        write_file(checkpoint_of({"params": net}, blueprint) | MARK, out)
    else:
        raw = pick_weights(contents, model.checkpoint, prefer="params")
        nets = {"params": build(blueprint, raw, rescale=scale is not None), "params_ema": net}
        write_file(checkpoint_of(nets, blueprint) | MARK, out)
    trained = model.blueprint(weights)
    if scale not in (None, trained.scale, trained.arguments.get("upscale")):
        show(f"The upsampler is new: train these weights at x{scale} before you use them")
    show(f"Wrote {out}")


def _was_converted(path: Path) -> bool:
    try:
        contents = read_file(path)
    except UserError:
        return False
    return isinstance(contents, dict) and contents.get("written_by") == MARK["written_by"]
