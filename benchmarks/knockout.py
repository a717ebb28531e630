"""What each part of the HGABs is worth: the PSNR lost when its output is replaced by its mean."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

from torch import Tensor, nn

from haat_arch import load
from haat_arch.checkpoint.blueprint import import_networks
from haat_arch.inference.evaluate import Entrant, Evaluation
from haat_arch.inference.report import lead_over
from haat_arch.inference.upscaler import Upscaler

from .common import header, row

PARTS = {
    "W-MSA": ["w_msa"],
    "SW-MSA": ["sw_msa"],
    "Grid-MSA": ["grid_msa"],
    "All three attentions": ["w_msa", "sw_msa", "grid_msa"],
    "Channel attention": ["ca"],
    "MLP": ["mlp"],
}


def mean_over_pixels(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.flatten(0, -2).mean(0).expand_as(output)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE")
    args = parser.parse_args()
    import_networks(args.imports)
    entrants = []
    for label in "whole", *PARTS:
        net = load(args.model)
        for path, layer in net.named_modules():
            if path.endswith(tuple(f".hgab.{name}" for name in PARTS.get(label, []))):
                layer.register_forward_hook(mean_over_pixels)
        entrants.append(Entrant(label, Upscaler(net, precision="fp32", whole=True)))
    (result,) = Evaluation(entrants, net.upscale).run([args.folder])
    header("Replaced by its mean", "Loss, dB", "95% interval")
    for label in PARTS:
        lead = lead_over(result, label)
        row(label, f"{lead.mean:.3f}", f"{lead.low:.3f} to {lead.high:.3f}")


if __name__ == "__main__":
    main()
