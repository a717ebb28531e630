"""Read a HAAT or DRCT checkpoint into a network, and write one."""

from __future__ import annotations

import io
import math
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .errors import UserError, first_line, hint
from .files import atomic_write
from .haat_arch import FORMAT_VERSION, HAAT, SAVED_SETTINGS

State = dict[str, Tensor]
PathLike = str | os.PathLike[str]

SETTINGS_KEY = "_extra_state"
BUNDLED = ("tiny-x2", "tiny-x3", "tiny-x4")
FREE_SETTINGS = ("grid_region", "drop_path_rate", "use_checkpoint")  # no weight depends on them


def load(path: PathLike, *, device: str | torch.device = "cpu", **overrides: Any) -> HAAT:
    """Build the network that a HAAT or DRCT checkpoint describes, in eval mode.

    `path` is a file or one of `BUNDLED`. EMA weights are preferred. `overrides` are constructor
    arguments that no weight depends on, such as `grid_region`; `hgab=True` adds identity HGABs.
    """
    return build(pick_weights(read_file(path), path), path, **overrides).to(device)


def build(state: State, source: PathLike, *, rescale: bool = False, **overrides: Any) -> HAAT:
    """`load`, from a state dict. With `rescale`, the scale may differ from the weights'."""
    state = from_drct(state)
    settings = read_settings(state, source)
    if "scale" in overrides:
        overrides["upscale"] = overrides.pop("scale")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # new layers are the same each time
        try:
            net = HAAT(**{**settings, **overrides})
        except ValueError as error:
            raise UserError(f"{source}: {error}") from error
    transfer(state, net, source, rescale=rescale)
    return net.eval()


def locate(name: PathLike) -> Path:
    """The file that a path or a bundled model's name stands for."""
    path = Path(name).expanduser()
    if name in BUNDLED:
        path = Path(__file__).with_name("weights") / f"{name}.safetensors"
    if not path.is_file():
        raise UserError(f"{name}: no such checkpoint file{hint(name, BUNDLED)}")
    return path


def read_file(name: PathLike) -> Any:
    """The contents of a .pth or .safetensors file. No code in it is run."""
    path = locate(name)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path}: not a checkpoint of tensors and plain values only") from error
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(f"{path}: damaged, or not a checkpoint ({first_line(error)})") from error


def write_file(contents: dict[str, Any], path: Path) -> None:
    """Write a .pth file or, from a flat state dict, a .safetensors file."""
    with atomic_write(path) as file:
        if path.suffix.lower() == ".safetensors":
            file.write(safetensors.torch.save({k: v.contiguous() for k, v in contents.items()}))
        else:
            buffer = io.BytesIO()  # torch.save would turn a full disk into an obscure error
            torch.save(contents, buffer)
            file.write(buffer.getbuffer())


def pick_weights(contents: Any, source: PathLike, prefer: str | None = "params_ema") -> State:
    """The state dict inside a checkpoint, without any wrapper's prefix."""
    if isinstance(contents, Mapping):
        keys = (prefer, "params_ema", "params")
        state = next((contents[key] for key in keys if key in contents), contents)
        if isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values())):
            return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in state.items()}
    raise UserError(f"{source}: holds no network weights ('params_ema', 'params' or a state dict)")


def from_drct(state: State) -> State:
    """Rename DRCT's weights to ours and drop its masks and indices. Others pass unchanged."""
    if "layers.0.swin1.norm1.weight" not in state:
        return state
    stages = sum(bool(re.fullmatch(r"upsample\.\d+\.weight", key)) for key in state)
    renames: list[tuple[str, Any]] = [
        (r"^layers\.(\d+)\.adjust(\d)", r"layers.\1.swin\2.transition"),
        (r"^layers\.(\d+)\.swin(\d)", lambda m: f"groups.{m[1]}.sdrcb.layers.{int(m[2]) - 1}"),
        (r"relative_position_bias_table$", "position_table"),
        (r"^patch_embed\.norm\.", "norm_first."),
        (r"^norm\.", "norm_last."),
        (r"^conv_after_body\.", "conv_body."),
        (r"^conv_before_upsample\.", "upsampler."),
        (r"^upsample\.(\d+)", lambda m: f"upsampler.{int(m[1]) + 2}"),
        (r"^conv_last\.", f"upsampler.{2 + 2 * stages}."),
    ]
    ours = {}
    for key, value in state.items():
        if not key.endswith(("attn_mask", "relative_position_index")):
            for pattern, replacement in renames:
                key = re.sub(pattern, replacement, key)
            ours[key] = value.squeeze((2, 3)) if key.endswith("transition.weight") else value
    return ours


def is_haat(state: Mapping[str, Any]) -> bool:
    return "groups.0.sdrcb.layers.0.attn.position_table" in state


def read_settings(state: State, source: PathLike) -> dict[str, Any]:
    """The constructor arguments of the network that these weights came from."""
    if not is_haat(state):
        raise UserError(f"{source}: not a HAAT or DRCT checkpoint")
    version = float(state[SETTINGS_KEY].flatten()[:1].sum()) if SETTINGS_KEY in state else 0
    if version > FORMAT_VERSION:
        raise UserError(f"{source}: format {version:g} is from a later release; upgrade haat")
    try:
        settings = _settings_from_shapes({key: value.shape for key, value in state.items()})
        if SETTINGS_KEY in state:
            interval, region, img_range, skip = state[SETTINGS_KEY].tolist()[1:]
            saved = round(interval), round(region), img_range, skip > 0.5
            settings.update(zip(SAVED_SETTINGS, saved, strict=True))
        # Shapes that imply a huge network must fail here, before anything is allocated.
        with torch.device("meta"):
            needed = sum(p.numel() for p in HAAT(**settings).parameters())
        if needed > 2 * sum(v.untyped_storage().nbytes() // v.itemsize for v in state.values()):
            raise ValueError("most of the weights are missing")
    except KeyError as error:
        raise UserError(f"{source}: the weight {error} is missing") from error
    except (ArithmeticError, IndexError, StopIteration, TypeError, ValueError) as error:
        raise UserError(f"{source}: weights of no valid network ({first_line(error)})") from error
    return settings


def _settings_from_shapes(shapes: dict[str, torch.Size]) -> dict[str, Any]:
    dim, channels = shapes["conv_first.weight"][:2]
    layer, hgab = "groups.0.sdrcb.layers", "groups.0.hgab"
    growth = shapes[f"{layer}.0.transition.weight"][0]
    tables = [shapes[f"{layer}.{j}.attn.position_table"] for j in range(5)]
    mlps = [shapes[f"{layer}.{j}.mlp.fc1.weight"] for j in range(3)]
    convs = sorted(
        (int(match[1]), shape[0])
        for key, shape in shapes.items()
        if (match := re.fullmatch(r"upsampler\.(\d+)\.weight", key))
    )
    direct = len(convs) == 1
    area = convs[0][1] // channels if direct else math.prod(n // 64 for _, n in convs[1:-1])
    settings = {
        "upscale": math.isqrt(area),
        "in_chans": channels,
        "embed_dim": dim,
        "num_groups": len({key.split(".")[1] for key in shapes if key.startswith("groups.")}),
        "num_heads": next(
            n
            for n in range(1, dim + 1)
            if all(n - (dim + j * growth) % n == table[1] for j, table in enumerate(tables))
        ),
        "window_size": (math.isqrt(tables[0][0]) + 1) // 2,
        "growth": growth,
        "mlp_ratio": max(hidden / width for hidden, width in mlps),
        "hgab": any(key.startswith(hgab) for key in shapes),
        "upsampler": "pixelshuffledirect" if direct else "pixelshuffle",
    }
    if settings["hgab"]:
        settings["grid_heads"] = shapes[f"{hgab}.grid_msa.bias1.4.weight"][0]
        settings["window_heads"] = shapes[f"{hgab}.w_msa.position_table"][1]
        settings["squeeze_factor"] = dim // shapes[f"{hgab}.ca.squeeze.weight"][0]
    return settings


def transfer(
    state: State, net: torch.nn.Module, source: PathLike, *, rescale: bool = False
) -> list[str]:
    """Load HAAT or DRCT weights into a HAAT, and return the names of the weights that are new.

    HGABs may be new, as they start as the identity. With `rescale`, so may the layers that differ
    between scales. Any other mismatch is an error.
    """
    state, own = dict(from_drct(state)), net.state_dict()
    theirs, ours = read_settings(state, source), read_settings(own, "the network")
    adaptable = {*FREE_SETTINGS, *(["upscale"] if rescale else [])}
    if not theirs["hgab"]:
        adaptable |= {"hgab", "grid_interval"}
    for name, value in {"bicubic_skip": False, **theirs}.items():
        if name not in adaptable and ours.get(name, value) != value:
            raise UserError(f"{source}: the weights have {name}={value}, the network {ours[name]}")

    may_be_new = {key for key in own if ".hgab." in key and not theirs["hgab"]}
    if theirs["upscale"] != ours["upscale"]:
        may_be_new |= _move_upsampler(state, own)
    state[SETTINGS_KEY] = own[SETTINGS_KEY]
    load_exactly({**{key: own[key] for key in may_be_new}, **state}, net, source)
    return [key for key in own if key not in state]


def _move_upsampler(state: State, own: State) -> set[str]:
    """Keep the upsampler's layers that serve the new scale too. Returns the keys of the others."""
    old, new = (
        sorted({k.rsplit(".", 1)[0] for k in keys if k.startswith("upsampler.")})
        for keys in (state, own)
    )
    taken = {key: state.pop(key) for key in list(state) if key.startswith("upsampler.")}
    for was, now in [*zip(old[:-1], new[:-1], strict=False), (old[-1], new[-1])]:
        if taken[f"{was}.weight"].shape == own[f"{now}.weight"].shape:
            state.update({f"{now}.{kind}": taken[f"{was}.{kind}"] for kind in ("weight", "bias")})
    return {key for key in own if key.startswith("upsampler.") and key not in state}


def load_exactly(state: State, net: torch.nn.Module, source: PathLike) -> None:
    """A strict `load_state_dict` for any network, with short errors, that refuses NaN."""
    own = net.state_dict()
    problems = [f"{key} is missing" for key in own if key not in state]
    for key, value in state.items():
        if key not in own:
            problems.append(f"{key} has no place in the network")
        elif value.shape != own[key].shape:
            problems.append(f"{key} is {list(value.shape)}, not {list(own[key].shape)}")
        elif not value.isfinite().all():
            problems.append(f"{key} is not finite")
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise UserError(f"{source}: the weights do not fit: {problems[0]}{more}")
    net.load_state_dict(state)
