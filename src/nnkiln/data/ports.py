"""A model's inputs and outputs as a person meets them: by name, and with what the model's metadata says of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nnkiln.formats.metadata import Metadata, TensorMetadata, read_metadata
from nnkiln.graph import Model, ModelError, Tensor
from nnkiln.graph.model import signature_named


@dataclass(frozen=True)
class Port:
    name: str  # the signature's name for the tensor, or else its own
    tensor: Tensor
    metadata: TensorMetadata = field(default_factory=TensorMetadata)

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

    `sample_rate` takes the place of the one in the metadata.
    """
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
