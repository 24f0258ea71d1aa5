"""A model's inputs and outputs as a person meets them: by name, and with what the model tells of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nnkiln.formats.metadata import Metadata, TensorMetadata, read_metadata
from nnkiln.graph import Model, ModelError, Tensor
from nnkiln.graph.entries import readable
from nnkiln.graph.model import flaws_of, signature_named
from nnkiln.tools.inputs import implied
from nnkiln.tools.inputs.scaling import PIXEL_RANGES, Scaling
from nnkiln.tools.inputs.ultralytics import Yolo, yolo_in

_MOST_FLAWS = 10  # that are named


@dataclass(frozen=True)
class Port:
    name: str  # the signature's name for the tensor, or else its own
    tensor: Tensor
    metadata: TensorMetadata = field(default_factory=TensorMetadata)
    pixels: Scaling | None = None  # how an input takes a picture, if the model tells
    holds_classes: bool = False  # an output's elements are the numbers of classes, not their scores
    classes: int | None = None  # how many of those there are, if the graph tells
    yolo: Yolo | None = None  # the model's description

    def __str__(self) -> str:
        return str(replace(self.tensor, name=self.name))


@dataclass(frozen=True)
class Ports:
    subgraph: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    about: Mapping[str, str]
    notes: tuple[str, ...]


def ports_of(model: Model, signature: str | None = None, sample_rate: int | None = None) -> Ports:
    """The ports of one signature, or of the main subgraph, in the subgraph's order.

    `sample_rate` takes the place of the one that the model tells.
    """
    stated = stated_ports(model, signature, sample_rate)
    graph = model.subgraphs[stated.subgraph]
    yolo = yolo_in(readable(model.files), classifies=any(port.tensor.rank == 2 for port in stated.outputs))

    def as_input(port: Port, number: int) -> Port:
        metadata = port.metadata
        if metadata.mean and metadata.std:
            pixels: Scaling | None = Scaling(metadata.mean, metadata.std, "from the model's metadata")
        elif yolo and (yolo.task or yolo.finds_objects):  # YOLOv5's classifiers take another range
            pixels = PIXEL_RANGES[0].scaling(f"as Ultralytics' {yolo.file} implies")
        else:
            pixels = implied.pixel_scaling(graph, number) if port.tensor.rank in (3, 4) else None
        rate = metadata.sample_rate or implied.sample_rate(graph, number)
        return replace(port, metadata=replace(metadata, sample_rate=rate), pixels=pixels, yolo=yolo)

    def as_output(port: Port, number: int) -> Port:
        metadata = port.metadata
        if yolo and metadata.axis_labels in ("", yolo.file):  # a detector's rows mix boxes with scores
            metadata = replace(metadata, axis_labels=yolo.file if port.tensor.rank == 2 else "")
        classes = implied.detected_classes(graph, number) if port.tensor.rank <= 2 else None
        holds_classes = bool(metadata.value_labels or classes)
        return replace(port, metadata=metadata, holds_classes=holds_classes, classes=classes, yolo=yolo)

    flaws = flaws_of(model)
    flaws[_MOST_FLAWS:] = [f"and {len(flaws) - _MOST_FLAWS} more flaws"] * (len(flaws) > _MOST_FLAWS)
    inputs, outputs = map(as_input, stated.inputs, graph.inputs), map(as_output, stated.outputs, graph.outputs)
    return replace(stated, inputs=tuple(inputs), outputs=tuple(outputs), notes=(*stated.notes, *flaws))


def stated_ports(model: Model, signature: str | None, sample_rate: int | None) -> Ports:
    """With only what TFLITE_METADATA and the user say."""
    chosen = None if signature is None else signature_named(model, signature)
    number = chosen.subgraph if chosen else 0
    subgraph = model.subgraphs[number]
    notes: tuple[str, ...] = ()
    try:
        metadata = read_metadata(model, number)
    except ModelError as error:  # the graph is sound without it
        metadata, notes = Metadata({}, {}, {}), (f"{error}; it is ignored",)

    def ports(
        indices: tuple[int, ...], named: Mapping[str, int], described: Mapping[int, TensorMetadata]
    ) -> tuple[Port, ...]:
        names = {index: name for name, index in named.items()}
        return tuple(
            Port(names.get(i, subgraph.tensors[i].name), subgraph.tensors[i], described.get(i, TensorMetadata()))
            for i in indices
        )

    inputs = ports(subgraph.inputs, chosen.inputs if chosen else {}, metadata.inputs)
    if sample_rate:
        inputs = tuple(replace(port, metadata=replace(port.metadata, sample_rate=sample_rate)) for port in inputs)
    outputs = ports(subgraph.outputs, chosen.outputs if chosen else {}, metadata.outputs)
    return Ports(number, inputs, outputs, metadata.about, notes)
