"""The model as plain immutable data, and the errors. Private, but for the names that `nnkiln` re-exports."""

from nnkiln.graph.dtypes import Array, DType, Shape
from nnkiln.graph.errors import BackendError, Error, ExecutionError, InputError, ModelError, UnsupportedError
from nnkiln.graph.model import CUSTOM_PREFIX, OMITTED, Model, Operator, Signature, Subgraph
from nnkiln.graph.tensor import Quantization, Tensor

__all__ = [
    "CUSTOM_PREFIX",
    "OMITTED",
    "Array",
    "BackendError",
    "DType",
    "Error",
    "ExecutionError",
    "InputError",
    "Model",
    "ModelError",
    "Operator",
    "Quantization",
    "Shape",
    "Signature",
    "Subgraph",
    "Tensor",
    "UnsupportedError",
]
