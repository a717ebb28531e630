"""`haat convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..checkpoint.files import read_file, write_file
from ..checkpoint.loading import build
from ..checkpoint.weights import checkpoint_of, pick_weights
from ..errors import UserError, require_extra
from ..files import atomic_write, refuse_existing
from .networks import Model, adapt


def convert(model: Model, out: Path, scale: int | None, add_hgab: bool, overwrite: bool) -> None:
    kind = out.suffix.lower()
    if kind not in (".pth", ".safetensors", ".onnx"):
        raise UserError(f"{out}: the name must end in .pth, .safetensors or .onnx")
    refuse_existing(out, overwrite)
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

        print("Exporting and checking; a full-size network takes minutes", flush=True)
        data, error = checked_onnx(adapt(net, blueprint, weights.source))
        with atomic_write(out) as file:
            file.write(data)
        print(f"onnxruntime agrees with PyTorch to {error:.1e}")
    elif kind == ".safetensors":
        write_file(checkpoint_of({"params": net}, blueprint), out)
    else:
        raw = pick_weights(contents, model.checkpoint, prefer="params")
        nets = {"params": build(blueprint, raw, rescale=scale is not None), "params_ema": net}
        write_file(checkpoint_of(nets, blueprint), out)
    trained = model.blueprint(weights)
    if scale not in (None, trained.scale, trained.arguments.get("upscale")):
        print(f"The upsampler is new: train these weights at x{scale} before you use them")
    print(f"Wrote {out}")
