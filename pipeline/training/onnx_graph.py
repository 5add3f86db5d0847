"""Turns a trained network into the ONNX graph of a bundle."""

import logging
import warnings
from typing import Any

import onnx
import torch
from onnxscript import ir, optimizer

from clickrank.models.catalogue import MODELS
from clickrank.models.layout import Layout
from clickrank.models.network import Network
from clickrank.models.settings import ModelSettings
from clickrank.pipeline import storage
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving.bundle import onnx_inputs

NOT_IN_THE_GRAPH: Any = {
    "tables": {"__all__": {"rows"}},
    "fields": {"__all__": {"mean_length"}},
    "links": {"__all__": {"mean", "deviation"}},
}
"""The parts of a layout that change from day to day, none of which the network reads."""
_last_traced: dict[str, onnx.ModelProto] = {}


def to_onnx(network: Network, settings: ModelSettings, layout: Layout) -> bytes:
    """Tracing takes seconds, which is most of a small partition's time in the daily loop. So the
    last trace is used again with new weights, if it is of the same built-in model."""
    module = _WithFlatInputs(network, layout).eval()
    key = storage.digest(settings, layout.model_dump(mode="json", exclude=NOT_IN_THE_GRAPH))
    if (traced := _last_traced.get(key)) is None or settings.name not in MODELS:
        _last_traced.clear()
        traced = _last_traced[key] = _trace(module, settings.name, layout)
    model = ir.from_proto(traced)
    for name, tensor in module.state_dict().items():
        if name in model.graph.initializers:
            model.graph.initializers[name].const_value = ir.tensor(tensor.numpy(), name=name)
    optimizer.optimize(model)  # it folds the weights into each other, so it comes after them
    proto = ir.to_proto(model)
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    if not layout.positions:  # whoever runs the graph should not have to give an unused input
        del proto.graph.input[-1]
    return proto.SerializeToString()


class _WithFlatInputs(torch.nn.Module):
    """The network as ONNX needs it: with a flat list of tensors in, and one out."""

    def __init__(self, network: Network, layout: Layout) -> None:
        super().__init__()
        self.network, self._layout = network, layout
        self._sequences = list(layout.shape.sequences)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        pooled, *rest, positions = inputs
        dense = {name: rest.pop(0) for name in self._layout.dense}
        logits, _ = self.network(pooled, dense, dict(zip(self._sequences, rest, strict=True)))
        return list(self.network.outcomes(logits, positions).values())


def _trace(module: _WithFlatInputs, name: str, layout: Layout) -> onnx.ModelProto:
    batch = torch.export.Dim("batch")
    example = onnx_inputs(
        torch.randn(3, layout.width),
        {group: torch.randn(3, width) for group, width in layout.dense.items()},
        {sequence: torch.ones(3, dtype=torch.int64) for sequence in layout.shape.sequences},
        torch.zeros(3, dtype=torch.int64),
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (list(example.values()),),
                input_names=list(example),
                output_names=[f"logits/{label}" for label in layout.labels],
                dynamic_shapes=([{0: batch}] * len(example),),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise UserError(f"The head {name} cannot be exported to ONNX: {cause}") from None
    return program.model_proto  # type: ignore[union-attr]
