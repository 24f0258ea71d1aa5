"""The one rewriter: it shows a rule each operator of each subgraph in turn, and builds the model that results.

A rule returns the values that replace the operator's outputs, or None to leave it. A value may be `Changed`: of another
type, scale or shape than the tensor was. Later rules that ask for `site.latest` then build on it as it is, and other
readers get it restored. What nothing reads is dropped, so a run of such operators has conversions only at its ends.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar

from nnkiln import ops
from nnkiln.graph import CUSTOM_PREFIX, OMITTED, DType, Model, ModelError, Operator, Signature, Subgraph, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.graph.model import METADATA_BY_INDEX, problem_with
from nnkiln.transform.liveness import has_effect
from nnkiln.transform.values import Argument, Value, ValueBuilder

_Goal = TypeVar("_Goal")


@frozen
class Changed:
    value: Value
    restored: Value | None = None  # as the tensor was; by default the same real numbers, which needs the same shape


Result: TypeAlias = Value | Changed
Replacement: TypeAlias = Result | Sequence[Result] | None


@frozen
class Site(Generic[_Goal]):
    """One operator, as a rule sees it."""

    operator: Operator
    index: int
    builder: ValueBuilder
    subgraphs: list[Subgraph]  # the model's; a rule that makes a loop adds to them
    subgraph: int
    goal: _Goal  # whatever the caller of `rewrite` has to tell its rules
    is_last: bool  # whether it writes an output of its subgraph
    changed: Mapping[int, Value]  # by the index of the tensor that restores each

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

    def latest(self, position: int) -> Value:
        """An input as the rule for its producer left it: changed, if that was so."""
        return self.changed.get(self[position].index, self[position])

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


def rewrite(
    model: Model,
    rule: Callable[[Site[_Goal]], Replacement],
    goal: _Goal,
    *,
    repeats: bool = False,
    input_like: Callable[[Tensor], Tensor] | None = None,
    changes_outputs: bool = False,
) -> tuple[Model, Counter[str]]:
    """The new model, which is the same object if nothing was to do, and how many operators of each name were replaced.

    With `repeats`, the rule also sees what it gave, until it leaves all. Callers see the types that they did, unless
    `input_like` gives another for an input, or `changes_outputs` lets a changed output stay so. Subgraphs that
    operators call always keep theirs.
    """
    subgraphs, replaced = list(model.subgraphs), Counter[str]()
    called = {index for graph in model.subgraphs for op in graph.operators for index in op.called_subgraphs}
    for number, _ in enumerate(subgraphs):  # the list grows meanwhile
        is_old = number < len(model.subgraphs)
        ends = (input_like, changes_outputs) if is_old and number not in called else (None, False)
        names = _Sweep(subgraphs, number).run(rule, goal, *ends)
        replaced.update(name.removeprefix(CUSTOM_PREFIX) for name in (names if is_old else ()))
        while names and repeats:
            names = _Sweep(subgraphs, number).run(rule, goal, None, ends[1])
    if tuple(subgraphs[: len(model.subgraphs)]) == model.subgraphs:
        return model, replaced
    if stale := next(filter(None, (problem_with(signature, model) for signature in model.signatures)), ""):
        raise ModelError(f"{stale}, and rewriting {', '.join(replaced) or 'inputs'} would give that number to another")
    signatures = tuple(_moved(s, model.subgraphs[s.subgraph], subgraphs[s.subgraph]) for s in model.signatures)
    metadata = {name: data for name, data in model.metadata.items() if name not in METADATA_BY_INDEX}
    return replace(model, subgraphs=tuple(subgraphs), signatures=signatures, metadata=metadata), replaced


class _Sweep:
    """Once through one of `subgraphs`, whose place the result takes."""

    def __init__(self, subgraphs: list[Subgraph], number: int) -> None:
        self._subgraphs, self._number, self._old = subgraphs, number, subgraphs[number]
        self._builder = builder = ValueBuilder(self._old.name)
        builder.inputs = list(self._old.inputs)
        # Old converters, and Circle's, never set has_rank.
        builder.tensors = [replace(t, has_rank=True) if _has_hidden_rank(t) else t for t in self._old.tensors]
        self._successors: dict[int, int] = {}
        self._changed: dict[int, Value] = {}
        self._taken = set(range(len(builder.tensors)))  # these have a name and a role already

    def run(
        self,
        rule: Callable[[Site[_Goal]], Replacement],
        goal: _Goal,
        input_like: Callable[[Tensor], Tensor] | None,
        changes_outputs: bool,
    ) -> list[str]:
        """Returns the names of the operators that were replaced."""
        old, builder, successors, replaced = self._old, self._builder, self._successors, []
        for position, number in enumerate(old.inputs):
            tensor = builder.tensors[number]
            if input_like and (like := input_like(tensor)) is not tensor:
                builder.inputs[position] = builder.add(
                    replace(tensor, dtype=like.dtype, quantization=like.quantization)
                )
                self._taken.add(builder.inputs[position])
                self._succeed(number, Changed(Value(builder, builder.inputs[position])))
        for index, operator in enumerate(old.operators):
            operator = replace(operator, inputs=tuple(successors.get(number, number) for number in operator.inputs))
            is_last = not set(operator.outputs).isdisjoint(old.outputs)
            results = rule(Site(operator, index, builder, self._subgraphs, self._number, goal, is_last, self._changed))
            if results is None:
                builder.record(operator)
                if has_effect(operator, old):
                    builder.pinned.add(operator)
                continue
            replaced.append(operator.name)
            listed = [results] if isinstance(results, Value | Changed) else results
            for number, result in zip(operator.outputs, listed, strict=True):
                self._succeed(number, result)
        if replaced or successors:
            outputs = {number: self._output(number, changes_outputs) for number in dict.fromkeys(old.outputs)}
            pruned = builder.pruned([outputs[number] for number in old.outputs])
            self._subgraphs[self._number] = replace(pruned, extras=old.extras)
        return replaced

    def _succeed(self, number: int, result: Result) -> None:
        original, is_output = self._builder.tensors[number], number in self._old.outputs
        if isinstance(result, Value):
            self._successors[number] = self._stand_in(result, original, is_output)
            return
        restored = result.restored or _converted(result.value, original)
        self._successors[number] = self._stand_in(restored, original, is_output)
        self._changed[self._successors[number]] = result.value

    def _output(self, number: int, may_be_changed: bool) -> Value:
        index, original = self._successors.get(number, number), self._builder.tensors[number]
        if may_be_changed and (value := self._changed.get(index)):
            form = original if value.tensor.shape == original.shape else value.tensor
            like = replace(form, name=original.name, dtype=value.dtype, quantization=value.tensor.quantization)
            index = self._stand_in(value, like, is_output=True)
        return Value(self._builder, index)

    def _stand_in(self, result: Value, like: Tensor, is_output: bool) -> int:
        """The index of a tensor with the elements of `result`, which is described as `like` is."""
        assert result.dtype is like.dtype, f"{result.tensor} cannot stand for {like}, unless it is Changed"
        if result.index in self._taken or (is_output and result.tensor.data is not None):
            result = self._builder.copy(result)
        described = result.tensor if result.tensor.data is not None or not like.has_rank else like
        self._builder.tensors[result.index] = replace(described, name=like.name, quantization=like.quantization)
        self._taken.add(result.index)
        return result.index


def _has_hidden_rank(tensor: Tensor) -> bool:
    return not tensor.has_rank and (bool(tensor.shape) or tensor.data is not None)


def _converted(value: Value, like: Tensor) -> Value:
    """The same real numbers, in the type and the scale of `like`."""
    if like.quantization is None:
        return value.real().cast(like.dtype)
    return (value if value.is_quantized else value.cast(DType.FLOAT32)).quantized(like)


def _moved(signature: Signature, old: Subgraph, new: Subgraph) -> Signature:
    inputs, outputs = dict(zip(old.inputs, new.inputs, strict=True)), dict(zip(old.outputs, new.outputs, strict=True))
    return replace(
        signature,
        inputs={name: inputs[number] for name, number in signature.inputs.items()},
        outputs={name: outputs[number] for name, number in signature.outputs.items()},
    )
