"""Applies the rules to each operator of each subgraph, and again to what they gave, until none has anything to do.

A rule returns the values that replace the operator's outputs, or None to leave it. It must leave what LiteRT runs.
If it refuses, the operator is written as it is where the format allows, and the user is told.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from nnkiln import ops
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import (
    CUSTOM_PREFIX,
    OMITTED,
    Fault,
    Model,
    ModelError,
    Operator,
    Signature,
    Subgraph,
    Tensor,
    UnsupportedError,
)
from nnkiln.graph.model import METADATA_BY_INDEX, problem_with
from nnkiln.ops.values import Argument, Value, ValueBuilder

Target: TypeAlias = Literal["tflite", "circle", "nnapi"]  # the last is for a graph fresh from NNAPI
Replacement: TypeAlias = Value | Sequence[Value] | None
Rule: TypeAlias = Callable[["Site"], Replacement]

FILES: tuple[Target, ...] = ("tflite", "circle")
ANY = "*"  # in place of a name: the rule is tried on each builtin that no other has rewritten

_RULES: dict[tuple[Target, str], list[Rule]] = {}


def rewrites(*names: str, targets: Sequence[Target] = ("tflite",)) -> Callable[[Rule], Rule]:
    """Register the decorated function for the operators `names`, after their earlier rules."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            for name in names:
                _RULES.setdefault((target, name), []).append(rule)
        return rule

    return register


@dataclass(frozen=True)
class Site:
    """One operator, as its rules see it."""

    operator: Operator
    index: int
    builder: ValueBuilder
    subgraphs: list[Subgraph]  # the model's; a rule that makes a loop adds to them
    target: Target
    is_last: bool  # whether it writes an output of its subgraph

    @property
    def name(self) -> str:
        return self.operator.name

    @cached_property
    def options(self) -> Mapping[str, Any]:
        return {**ops.definition_of(self.name).defaults, **self.operator.options}

    @cached_property
    def node(self) -> ops.Node:
        return ops.bind(self.operator, self.index, self.builder.tensors)

    @cached_property
    def inputs(self) -> list[Value | None]:
        return [None if number == OMITTED else Value(self.builder, number) for number in self.operator.inputs]

    @property
    def given(self) -> list[Value]:
        return list(filter(None, self.inputs))

    @property
    def outputs(self) -> list[Tensor]:
        return [self.builder.tensors[number] for number in self.operator.outputs]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __getitem__(self, position: int) -> Value:
        return self.optional(position) or self.node.reject(f"input {position} is missing")

    def stores(self, enumeration: str, member: str) -> bool:
        """Whether the target's schema has an operator or a type."""
        return member in dialect("circle" if self.target == "circle" else "tflite").schema.enums[enumeration].codes

    def check(self) -> None:
        """Refuse an operator that nnkiln would not run either, before a rule builds on it."""
        if all(x.sizes is not None and None not in x.sizes for x in self.given):
            try:
                ops.output_shapes(self.node)
            except ops.ValueNeeded:
                return

    def again(self, inputs: Sequence[Argument], like: Sequence[Tensor] | None = None, **options: Any) -> list[Value]:
        """The same operator on other inputs, with other types of output, or with some other options."""
        intermediates = [self.builder.tensors[number] for number in self.operator.intermediates]
        options = {**self.operator.options, **options}
        return self.builder.emit(self.name, inputs, like or self.outputs, intermediates, **options)


@dataclass
class Log:
    replaced: Counter[str] = field(default_factory=Counter)  # the model's own operators, by name
    stuck: dict[str, str] = field(default_factory=dict)  # why a rule refused one that needed it, by name


def rewrite(model: Model, target: Target) -> tuple[Model, Log]:
    """The model is the same object if no rule applied."""
    subgraphs, log = list(model.subgraphs), Log()
    for number, subgraph in enumerate(subgraphs):  # the list grows meanwhile
        subgraphs[number], names = _rewrite_once(subgraph, subgraphs, target, log)
        if number < len(model.subgraphs):
            log.replaced.update(name.removeprefix(CUSTOM_PREFIX) for name in names)
        while names and target != "nnapi":
            subgraphs[number], names = _rewrite_once(subgraphs[number], subgraphs, target, log)
    if not log.replaced:
        return model, log
    if stale := next(filter(None, (problem_with(signature, model) for signature in model.signatures)), ""):
        raise ModelError(f"{stale}, and rewriting {', '.join(log.replaced)} would give that number to another")
    signatures = tuple(_moved(s, model.subgraphs[s.subgraph], subgraphs[s.subgraph]) for s in model.signatures)
    metadata = {name: data for name, data in model.metadata.items() if name not in METADATA_BY_INDEX}
    return replace(model, subgraphs=tuple(subgraphs), signatures=signatures, metadata=metadata), log


def _rewrite_once(
    subgraph: Subgraph, subgraphs: list[Subgraph], target: Target, log: Log
) -> tuple[Subgraph, list[str]]:
    builder, replaced = ValueBuilder(), []
    builder.name, builder.inputs = subgraph.name, list(subgraph.inputs)
    # Old converters, and Circle's, never set has_rank.
    builder.tensors = [replace(t, has_rank=True) if not t.has_rank and _has_shape(t) else t for t in subgraph.tensors]
    successors: dict[int, int] = {}
    taken = set(range(len(subgraph.tensors)))  # these have a name and a role already
    for index, operator in enumerate(subgraph.operators):
        operator = replace(operator, inputs=tuple(successors.get(number, number) for number in operator.inputs))
        is_last = not set(operator.outputs).isdisjoint(subgraph.outputs)
        site, results = Site(operator, index, builder, subgraphs, target, is_last), None
        try:
            results = _replacement(site)
        except (ModelError, UnsupportedError) as error:
            if not site.stores("BuiltinOperator", "CUSTOM" if site.name.startswith(CUSTOM_PREFIX) else site.name):
                raise
            log.stuck.setdefault(operator.name, Fault.of(error).problem)
        if results is None:
            builder.record(operator)
            if _has_effects(operator, builder.tensors):
                builder.pinned.add(operator)
            continue
        replaced.append(operator.name)
        for number, result in zip(operator.outputs, results, strict=True):
            successors[number] = _stand_in(result, number, number in subgraph.outputs, taken)
            taken.add(successors[number])
    if not replaced:
        return subgraph, replaced
    pruned = builder.pruned([Value(builder, successors.get(number, number)) for number in subgraph.outputs])
    return replace(pruned, extras=subgraph.extras), replaced


def _has_shape(tensor: Tensor) -> bool:
    return bool(tensor.shape) or tensor.data is not None


def _replacement(site: Site) -> Sequence[Value] | None:
    if site.name not in ops.definitions() or not site.operator.outputs or ops.definition_of(site.name).is_python:
        return None
    if any(tensor.is_variable for tensor in site.outputs):
        return None
    general = [] if site.name.startswith(CUSTOM_PREFIX) else _RULES.get((site.target, ANY), [])
    for rule in (*_RULES.get((site.target, site.name), ()), *general):
        if (results := rule(site)) is not None:
            return [results] if isinstance(results, Value) else results
    return None


def _has_effects(operator: Operator, tensors: Sequence[Tensor]) -> bool:
    definition = ops.definitions().get(operator.name)
    return not (definition and definition.pure) or any(tensors[number].is_variable for number in operator.outputs)


def _stand_in(result: Value, number: int, is_output: bool, taken: set[int]) -> int:
    """The index of a tensor with the elements of `result`, described as the tensor `number` was."""
    builder, original = result.builder, result.builder.tensors[number]
    assert result.dtype is original.dtype, f"{result.tensor} cannot stand for {original}"
    if result.index in taken or (is_output and result.tensor.data is not None):
        result = builder.copy(result)
    described = result.tensor if result.tensor.data is not None or not original.has_rank else original
    builder.tensors[result.index] = replace(described, name=original.name, quantization=original.quantization)
    return result.index


def assign(target: Value, value: Value) -> Value:
    """Copy `value` into `target` in each run.

    LiteRT may let RESHAPE share memory, and computes GATHER of constants only once; XNNPACK knows no variables.
    """
    builder = target.builder
    operator = Operator("SELECT_V2", (builder.constant_value(True).index, value.index, value.index), (target.index,))
    builder.record(operator)
    builder.pinned.add(operator)
    return target


def _moved(signature: Signature, old: Subgraph, new: Subgraph) -> Signature:
    inputs, outputs = dict(zip(old.inputs, new.inputs, strict=True)), dict(zip(old.outputs, new.outputs, strict=True))
    return replace(
        signature,
        inputs={name: inputs[number] for name, number in signature.inputs.items()},
        outputs={name: outputs[number] for name, number in signature.outputs.items()},
    )
