"""The option files of HAT and DRCT: their class names, and what their `network_g` means here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from basicsr.utils.registry import DATASET_REGISTRY, MODEL_REGISTRY

from ..errors import UserError
from ..option_file import Options

# Their classes add only padding and tiles to these, and our validation has both.
MODELS = {
    "HATModel": "SRModel",
    "DRCTModel": "SRModel",
    "RealHATMSEModel": "RealESRNetModel",
    "RealDRCTMSEModel": "RealESRNetModel",
    "RealHATGANModel": "RealESRGANModel",
    "RealDRCTGANModel": "RealESRGANModel",
}
DATASETS = {"ImageNetPairedDataset": "HRImageDataset"}
NO_SUCH_PART = "remove it; it belongs to a part of HAT that HAAT and DRCT do not have"
REMOVED = {
    "img_size": "remove it; HAAT takes any size",
    "resi_connection": "remove it; HAAT always has '1conv'",
    "patch_size": "remove it; a token is always one pixel",
    **dict.fromkeys(["compress_ratio", "conv_scale", "overlap_ratio"], NO_SUCH_PART),
}


def use_our_classes(opt: Options) -> list[str]:
    """Replace the names of classes that are not registered, and return a note on each."""
    datasets = opt.get("datasets")
    places = [(opt, "model_type", MODELS, MODEL_REGISTRY)]
    if isinstance(datasets, dict):
        sections = [each for each in datasets.values() if isinstance(each, dict)]
        places += [(section, "type", DATASETS, DATASET_REGISTRY) for section in sections]
    notes = []
    for section, key, ours, registry in places:
        name = str(section.get(key))
        if name in ours and name not in registry:
            section[key] = ours[name]
            notes.append(f"{name} runs as {ours[name]}")
    return notes


def explain_network(network: Mapping[str, Any]) -> None:
    """Refuse a HAAT that is described in HAT's or DRCT's words, and translate each of them."""
    lines = [f"{key}: {advice}" for key, advice in REMOVED.items() if key in network]
    if isinstance(depths := network.get("depths"), list):
        lines.append(f"depths: write num_groups: {len(depths)}")
    if isinstance(heads := network.get("num_heads"), list) and heads:
        lines.append(f"num_heads: write num_heads: {heads[0]}")
    if "gc" in network:
        lines.append(f"gc: write growth: {network['gc']}")
    if lines and "squeeze_factor" in network:
        lines.append("squeeze_factor: here it sets the HGAB's channel attention; the paper has 16")
    if lines:
        listed = "".join(f"\n  {line}" for line in lines)
        raise UserError(f"network_g has keys of HAT and DRCT. For HAAT, change these:{listed}")
