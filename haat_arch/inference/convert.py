"""`haat convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import checkpoint
from ..errors import UserError, require_extra
from ..files import atomic_write, refuse_existing
from ..haat_arch import HAAT


def convert(model: str, out: Path, scale: int | None, add_hgab: bool, overwrite: bool) -> None:
    kind = out.suffix.lower()
    if kind not in (".pth", ".safetensors", ".onnx"):
        raise UserError(f"{out}: the name must end in .pth, .safetensors or .onnx")
    refuse_existing(out, overwrite)
    contents = checkpoint.read_file(model)
    changes: dict[str, Any] = {"upscale": scale} if scale else {}
    if add_hgab:
        changes["hgab"] = True

    def network(key: str) -> HAAT:
        state = checkpoint.pick_weights(contents, model, prefer=key)
        return checkpoint.build(state, model, rescale=True, **changes)

    net = network("params_ema")
    if kind == ".onnx":
        require_extra("onnx", "onnxscript", "onnxruntime")
        from .export import checked_onnx

        print("Exporting and checking; a full-size network takes minutes", flush=True)
        data, error = checked_onnx(net)
        with atomic_write(out) as file:
            file.write(data)
        print(f"onnxruntime agrees with PyTorch to {error:.1e}")
    elif kind == ".safetensors":
        checkpoint.write_file(net.state_dict(), out)
    else:
        states = {"params": network("params").state_dict(), "params_ema": net.state_dict()}
        checkpoint.write_file(states, out)
    trained = checkpoint.from_drct(checkpoint.pick_weights(contents, model))
    if net.upscale != checkpoint.read_settings(trained, model)["upscale"]:
        print(f"The upsampler is new: train these weights at x{net.upscale} before you use them")
    print(f"Wrote {out}")
