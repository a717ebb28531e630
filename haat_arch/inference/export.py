"""ONNX with a free batch, height and width, checked in onnxruntime."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import onnxruntime
import torch

from ..errors import UserError

TOLERANCE = 1e-3  # a quarter of an 8-bit level


def checked_onnx(net: Any) -> tuple[bytes, float]:
    """The model, and its largest difference from PyTorch at sizes that were not traced."""
    window = net.window_size
    region = min(getattr(net, "grid_region", 1), 64)
    # torch.export fixes any count that is 1 in the example, so it has several of everything.
    side = 2 * max(window, region)
    example = torch.zeros(2, net.in_chans, side + window + 3, side + 2 * window + 5)
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            net,
            (example,),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: free, 2: free, 3: free},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    shape = program.model.graph.inputs[0].shape
    names = {0: "batch", 2: "height", 3: "width"}
    program.rename_axes({shape[axis]: name for axis, name in names.items()})  # type: ignore
    for node in program.model.graph.all_nodes():  # a trace holds the user's paths and source lines
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    data = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    generator, errors = torch.Generator().manual_seed(0), []
    for batch, height, width in (1, 1, 1), (3, window + 1, 5), (1, region + 7, 2 * window + 3):
        x = torch.rand(batch, net.in_chans, height, width, generator=generator)
        with torch.no_grad():
            expected = net(x)
        got = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
        errors.append(float((got - expected).abs().max()) if got.shape == expected.shape else 1e9)
        if not errors[-1] <= TOLERANCE:
            raise UserError(f"the export is off by {errors[-1]:.1e} at {width}x{height}; not saved")
    return data, max(errors)
