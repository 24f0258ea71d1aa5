"""What a model's authors say about it in TFLITE_METADATA: how to scale its inputs, and what its outputs are called."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnkiln.formats.flatbuffer import reader as flatbuffer
from nnkiln.formats.flatbuffer.reader import Table
from nnkiln.formats.flatbuffer.schema import Schema
from nnkiln.graph import Model, ModelError
from nnkiln.graph.entries import readable

METADATA_KEY = "TFLITE_METADATA"

# Only the fields that nnkiln uses. The entry itself stays in `Model.metadata`, so saving a model loses none.
SCHEMA = Schema(
    b"M001",
    "ModelMetadata",
    """
table ModelMetadata: name:string description:string version:string subgraph_metadata:[SubGraphMetadata] author:string
    license:string
table SubGraphMetadata: _ _ input_tensor_metadata:[TensorMetadata] output_tensor_metadata:[TensorMetadata]
table TensorMetadata: name:string description:string _ content:Content process_units:[ProcessUnit] _
    associated_files:[AssociatedFile]
table Content: properties:ContentProperties
union ContentProperties: NONE FeatureProperties ImageProperties BoundingBoxProperties AudioProperties
table AudioProperties: sample_rate:uint32
table ProcessUnit: options:ProcessUnitOptions
union ProcessUnitOptions: NONE NormalizationOptions
table NormalizationOptions: mean:[float32] std:[float32]
table AssociatedFile: name:string _ type:int8
""",
)
AXIS_LABELS, VALUE_LABELS = 2, 3  # an associated file's type


@dataclass(frozen=True)
class TensorMetadata:
    name: str = ""
    description: str = ""
    mean: tuple[float, ...] = ()  # the model takes (pixel − mean) / std; one value, or one a channel
    std: tuple[float, ...] = ()
    axis_labels: str = ""  # the name in `Model.files` of labels for the positions along the last axis
    value_labels: str = ""  # the same for the elements' values
    sample_rate: int | None = None  # of a sound


@dataclass(frozen=True)
class Metadata:
    about: Mapping[str, str]  # whichever of name, description, version, author and license are given
    inputs: Mapping[int, TensorMetadata]  # by tensor index
    outputs: Mapping[int, TensorMetadata]


def read_metadata(model: Model, subgraph: int = 0) -> Metadata:
    """The metadata of one subgraph; empty if there is none."""
    if METADATA_KEY not in readable(model.metadata):
        return Metadata({}, {}, {})
    data = model.metadata[METADATA_KEY]
    try:
        if data[4:8] != SCHEMA.identifier:
            raise ModelError(f"its identifier is {data[4:8]!r}, not {SCHEMA.identifier!r}")
        root = flatbuffer.read(np.frombuffer(data, np.uint8), SCHEMA)
        about = {key: value for key, value in root.items() if isinstance(value, str) and value}
        if subgraph >= len(root["subgraph_metadata"]):
            return Metadata(about, {}, {})
        tables, graph = root["subgraph_metadata"][subgraph], model.subgraphs[subgraph]
        return Metadata(
            about,
            _by_tensor(graph.inputs, tables["input_tensor_metadata"], model),
            _by_tensor(graph.outputs, tables["output_tensor_metadata"], model),
        )
    except ModelError as error:
        raise ModelError(f"the model's {METADATA_KEY} cannot be read: {error}") from None


def _by_tensor(numbers: tuple[int, ...], tables: tuple[Table, ...], model: Model) -> dict[int, TensorMetadata]:
    if tables and len(tables) != len(numbers):
        raise ModelError(f"it describes {len(tables)} tensor(s) where the model has {len(numbers)}")
    return {number: _tensor(table, model) for number, table in zip(numbers, tables, strict=False)}


def _tensor(table: Table, model: Model) -> TensorMetadata:
    def first_file(kind: int) -> str:  # any further ones are translations
        names = (file["name"] for file in table["associated_files"] if file["type"] == kind)
        return next((name for name in names if name in readable(model.files)), "")

    units = dict(unit["options"] for unit in table["process_units"] if unit["options"])
    scaling = units.get("NormalizationOptions", {"mean": (), "std": ()})
    content = table["content"] and table["content"]["properties"]
    return TensorMetadata(
        table["name"],
        table["description"],
        scaling["mean"],
        scaling["std"],
        first_file(AXIS_LABELS),
        first_file(VALUE_LABELS),
        (content and content[1].get("sample_rate")) or None,
    )
