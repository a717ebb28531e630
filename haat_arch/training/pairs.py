"""List the image pairs of a data set, and check them from their headers."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..data.pairing import check_sizes, match_names, split_mixed
from ..data.reading import Header
from ..errors import UserError
from .sections import Data
from .sources import Folder, Lmdb, listed_names


class Pair(NamedTuple):
    gt: str  # names in their sources
    lq: str | None  # None where the LR image is made from the HR one
    header: Header  # the HR image's


def find_pairs(data: Data, scale: int, gt: Folder, lq: Folder | None) -> list[Pair]:
    high = gt.select(listed_names(data.meta_info_file)) if data.meta_info_file else gt.names
    if lq is None:
        return [Pair(name, None, gt.header(name)) for name in high]
    if isinstance(gt, Lmdb) != isinstance(lq, Lmdb):
        raise UserError(f"{lq.root} and {gt.root}: only one is an LMDB")

    low = lq.names
    if os.path.samefile(gt.root, lq.root) and (mixed := split_mixed(gt.names)):
        high, low = high if data.meta_info_file else mixed[0], mixed[1]
    template = None if isinstance(gt, Lmdb) else data.filename_tmpl
    # As in BasicSR, the LR images of a list with subfolders lie side by side.
    names = [os.path.basename(name) for name in high] if data.meta_info_file else high
    unique = list(dict.fromkeys(names))  # a list may name an image twice, to draw it more often
    matched = match_names(unique, low, scale, (gt.root, lq.root), template)
    if (unused := set(low) - set(matched)) and not data.meta_info_file:
        raise UserError(f"{lq.label(min(unused))} has no HR image in {gt.root}")

    pairs, partner = [], dict(zip(unique, matched, strict=True))
    for name, short_name in zip(high, names, strict=True):
        pair = Pair(name, partner[short_name], gt.header(name))
        check_sizes(pair.header[:2], lq.header(partner[short_name])[:2], scale, gt.label(name))
        pairs.append(pair)
    return pairs
