"""Operators, subgraphs and signatures. Operators name tensors by their index in the subgraph, as the files do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from nnkiln.graph.dtypes import Array
from nnkiln.graph.entries import problems_of
from nnkiln.graph.errors import Error, InputError, ModelError
from nnkiln.graph.frozen import frozen
from nnkiln.graph.tensor import Tensor

OMITTED = -1  # stands for an optional input that is left out
CUSTOM_PREFIX = "CUSTOM:"
UNKNOWN_PREFIX = "BUILTIN_"  # and the code of a builtin that is newer than nnkiln
# These name tensors or operators by their indices, which rewriting or mending a graph changes.
METADATA_BY_INDEX = ("OfflineMemoryAllocation", "model_control_dependencies", "ONE_op_table")
_CALLS_ONE, _CALLS_SEVERAL = ("subgraph_index", "subgraph"), ("subgraph_indices", "called_computations")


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
    extras: Mapping[str, Any] = field(default_factory=dict)  # fields of the file that are only saved again

    @property
    def called_subgraphs(self) -> tuple[int, ...]:
        """The indices of the subgraphs that the options name."""
        called: list[int] = []
        for key, value in self.options.items():
            if key.endswith(_CALLS_ONE):
                called.append(value)
            elif key.endswith(_CALLS_SEVERAL):
                called.extend(value)
        return tuple(called)


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]  # in the order of execution
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""
    extras: Mapping[str, Any] = field(default_factory=dict)  # fields of the file that are only saved again


@dataclass(frozen=True)
class Signature:
    """A named way into a model, with its own names for the tensors of one subgraph."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@frozen(eq=False)
class Flaws:
    """What is wrong with a file, but need not keep it from running."""

    subgraphs: Mapping[int, Error] = field(default_factory=dict)  # an empty one stands in for each
    unread: tuple[str, ...] = ()  # other parts
    mended: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A neural network, as `nnkiln.load` returns it. Subgraph 0 is the main one."""

    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    description: str = ""
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)  # embedded in the model file: labels, vocabularies
    _extras: Mapping[str, Any] = field(default_factory=dict)  # fields of the file that are only saved again
    _flaws: Flaws = field(default_factory=Flaws)

    def __repr__(self) -> str:
        operators = sum(len(subgraph.operators) for subgraph in self.subgraphs)
        return f"<nnkiln.Model: {operators} operator(s) in {len(self.subgraphs)} subgraph(s)>"


_SOURCES: "WeakKeyDictionary[Model, Sequence[Array]]" = WeakKeyDictionary()


def note_sources(model: Model, sources: Sequence[Array]) -> None:
    """This very object was read from those bytes, and checked. They say all that it does, and are quicker to hash."""
    _SOURCES[model] = sources


def sources_of(model: Model) -> Sequence[Array]:
    return _SOURCES.get(model, ())


def extras_of(model: Model) -> Mapping[str, Any]:
    return model._extras


def with_file_details(model: Model, extras: Mapping[str, Any], flaws: Flaws | None = None) -> Model:
    """Adds what a reader found, and users are not shown."""
    return replace(model, _extras={**model._extras, **extras}, _flaws=flaws or model._flaws)


def with_remark(model: Model, remark: str) -> Model:
    """One more note on how its file was read."""
    return replace(model, _flaws=replace(model._flaws, mended=(*model._flaws.mended, remark)))


def has_mx_tensors(model: Model) -> bool:
    return any(tensor.block_axis is not None for subgraph in model.subgraphs for tensor in subgraph.tensors)


def with_calls_moved(operator: Operator, shift: int) -> Operator:
    """For subgraphs that now stand so many places later."""
    options = dict(operator.options)
    for key, value in options.items():
        if key.endswith(_CALLS_ONE):
            options[key] = value + shift
        elif key.endswith(_CALLS_SEVERAL):
            options[key] = tuple(index + shift for index in value)
    return replace(operator, options=options)


def reachable_from(model: Model, index: int) -> list[int]:
    """That subgraph, and all that it calls, however indirectly."""
    found = {index: None}
    for number in (pending := [index]):
        called = (callee for op in model.subgraphs[number].operators for callee in op.called_subgraphs)
        new = dict.fromkeys(n for n in called if n not in found and 0 <= n < len(model.subgraphs))
        found |= new
        pending += new
    return list(found)


def subgraph_at(model: Model, index: int) -> Subgraph:
    if error := model._flaws.subgraphs.get(index):
        raise type(error)(str(error))
    return model.subgraphs[index]


def signature_named(model: Model, key: str) -> Signature:
    """Raises ModelError for one that is stale or damaged."""
    for signature in model.signatures:
        if signature.key == key:
            if problem := problem_with(signature, model):
                raise ModelError(problem)
            subgraph_at(model, signature.subgraph)
            return signature
    known = ", ".join(repr(signature.key) for signature in model.signatures) or "none"
    raise InputError("; ".join([f"the model has no signature {key!r}; it has {known}", *model._flaws.unread[:1]]))


def usable_signatures(model: Model) -> list[Signature]:
    return [s for s in model.signatures if not (s.subgraph in model._flaws.subgraphs or problem_with(s, model))]


def problem_with(signature: Signature, model: Model) -> str:
    """Editing a graph tends to leave its signatures as they were."""
    if not 0 <= signature.subgraph < len(model.subgraphs):
        return f"signature {signature.key!r} is for subgraph {signature.subgraph}, which is missing"
    subgraph = model.subgraphs[signature.subgraph]
    roles = ("input", signature.inputs, {*subgraph.inputs}), ("output", signature.outputs, {*subgraph.outputs})
    for role, named, listed in () if signature.subgraph in model._flaws.subgraphs else roles:
        for name, number in named.items():
            if number not in listed:
                return f"signature {signature.key!r} is stale: {name!r} is tensor {number}, which is no {role}"
    return ""


def damage_of(model: Model) -> list[str]:
    """The parts of its file that `model` lacks."""
    broken = map(str, model._flaws.subgraphs.values())
    return [*broken, *model._flaws.unread, *problems_of(model.metadata), *problems_of(model.files)]


def flaws_of(model: Model) -> list[str]:
    stale = filter(None, (problem_with(signature, model) for signature in model.signatures))
    return [*damage_of(model), *stale, *model._flaws.mended]


def require_whole(model: Model) -> None:
    if damage := damage_of(model):
        raise ModelError(f"the model cannot be saved without loss, as a part of its file was not read: {damage[0]}")
