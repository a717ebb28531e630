"""Load `path.pretrain_network_*` into any registered network, and log what happened."""

from __future__ import annotations

import re

from basicsr.utils import get_root_logger
from torch import nn

from .. import checkpoint


def load_weights(net: nn.Module, path: str, key: str, strict: bool, rescale: bool) -> None:
    contents = checkpoint.read_file(path)
    state, own = checkpoint.pick_weights(contents, path, prefer=key), net.state_dict()
    if checkpoint.is_haat(own):
        # Scoring an upsampler that was never trained would mislead, so tests do not rescale.
        new = checkpoint.transfer(state, net, path, rescale=rescale)
    else:
        new = [] if strict else [k for k in own if k not in state or state[k].shape != own[k].shape]
        if not strict and len(new) < len(own):
            state = {k: own[k] if k in new else state[k] for k in own}
        checkpoint.load_exactly(state, net, path)

    used = next((k for k in (key, "params_ema", "params") if k in contents), "state dict")
    parts = dict.fromkeys(re.sub(r"(?<=hgab)\..*|\.(weight|bias)$", "", name) for name in new)
    get_root_logger().info(
        f"Loaded {len(own) - len(new)} of {len(own)} tensors from {path} [{used}]; "
        f"new: {', '.join(parts) or 'none'}"
    )
