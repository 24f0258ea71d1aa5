"""The model as plain immutable data, and the errors. Private, but for the names that `nnkiln` re-exports."""

from nnkiln.graph.dtypes import Array, DType, Shape
from nnkiln.graph.errors import (
    BackendError,
    Error,
    ExecutionError,
    Fault,
    InputError,
    ModelError,
    OutOfMemory,
    TooLargeToCompile,
    UnsupportedError,
)
from nnkiln.graph.model import CUSTOM_PREFIX, OMITTED, UNKNOWN_PREFIX, Model, Operator, Signature, Subgraph
from nnkiln.graph.sparsity import SparseLevel, Sparsity
from nnkiln.graph.tensor import Quantization, Tensor
from nnkiln.graph.validation import validate

__all__ = [
    "CUSTOM_PREFIX",
    "OMITTED",
    "UNKNOWN_PREFIX",
    "Array",
    "BackendError",
    "DType",
    "Error",
    "ExecutionError",
    "Fault",
    "InputError",
    "Model",
    "ModelError",
    "Operator",
    "OutOfMemory",
    "Quantization",
    "Shape",
    "Signature",
    "SparseLevel",
    "Sparsity",
    "Subgraph",
    "Tensor",
    "TooLargeToCompile",
    "UnsupportedError",
    "validate",
]
