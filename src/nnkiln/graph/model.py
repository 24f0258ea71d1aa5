"""Operators, subgraphs and signatures. Operators name tensors by their index in the subgraph, as the files do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nnkiln.graph.errors import InputError
from nnkiln.graph.tensor import Tensor

OMITTED = -1  # stands for an optional input that is left out
CUSTOM_PREFIX = "CUSTOM:"
UNKNOWN_PREFIX = "BUILTIN_"  # and the code of a builtin that is newer than nnkiln


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # a builtin's name in the schema, such as "CONV_2D", or CUSTOM_PREFIX and a custom operator's name
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Keys are the schema's field names, such as "stride_w". An enumeration is its member's name, such as "SAME";
    # a tensor type is a DType; a vector is a tuple, or `bytes` if it is of bytes.
    options: Mapping[str, Any] = field(default_factory=dict)
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    version: int = 1

    @property
    def called_subgraphs(self) -> tuple[int, ...]:
        """The indices of the subgraphs that the options name."""
        called: list[int] = []
        for key, value in self.options.items():
            if key.endswith(("subgraph_index", "subgraph")):
                called.append(value)
            elif key.endswith(("subgraph_indices", "called_computations")):
                called.extend(value)
        return tuple(called)


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]  # in the order of execution
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""


@dataclass(frozen=True)
class Signature:
    """A named way into a model, with its own names for the tensors of one subgraph."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A neural network, as `nnkiln.load` returns it. Subgraph 0 is the main one."""

    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    description: str = ""
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)  # embedded in the model file: labels, vocabularies

    def _reachable_from(self, index: int) -> list[int]:
        """That subgraph, and all that it calls, however indirectly."""
        found = {index: None}
        for number in (pending := [index]):
            called = (callee for op in self.subgraphs[number].operators for callee in op.called_subgraphs)
            new = dict.fromkeys(n for n in called if n not in found and 0 <= n < len(self.subgraphs))
            found |= new
            pending += new
        return list(found)

    def __repr__(self) -> str:
        operators = sum(len(subgraph.operators) for subgraph in self.subgraphs)
        return f"<nnkiln.Model: {operators} operator(s) in {len(self.subgraphs)} subgraph(s)>"


def signature_named(model: Model, key: str) -> Signature:
    for signature in model.signatures:
        if signature.key == key:
            return signature
    known = ", ".join(repr(signature.key) for signature in model.signatures) or "none"
    raise InputError(f"the model has no signature {key!r}; it has {known}")
