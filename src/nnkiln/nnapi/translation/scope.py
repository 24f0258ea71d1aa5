"""Translates one model's operations in order, and is what their rules work with.

The graph needs as constants some things that NNAPI lets a run decide: a stride that is an input, a size that follows
from data. A rule asks for those. If the model does not tell, the translation stops with a `Question`, and starts over
when a run has answered it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Fault, Model, ModelError, Subgraph, Tensor, UnsupportedError
from nnkiln.nnapi.codes import FuseCode, OperationCode
from nnkiln.nnapi.operands import (
    DTYPES,
    Definition,
    Lifetime,
    Operand,
    Operation,
    as_truths,
    require_addressable,
    typed,
)
from nnkiln.nnapi.translation.builder import Builder, Source
from nnkiln.nnapi.validation import slotted_inputs
from nnkiln.transform.values import BOOLEAN, TO_NCHW, TO_NHWC, Sizes, Value, is_static, with_sizes

Topic: TypeAlias = str | int  # "value", "rank", or the axis whose size is wanted
Answers: TypeAlias = Mapping[tuple[Operand, Topic], Any]
Rule: TypeAlias = Callable[["Call"], Value | Sequence[Value]]

_ACTIVATIONS = {
    FuseCode.FUSED_NONE: "NONE",
    FuseCode.FUSED_RELU: "RELU",
    FuseCode.FUSED_RELU1: "RELU_N1_TO_1",
    FuseCode.FUSED_RELU6: "RELU6",
}
RULES: dict[OperationCode, Rule] = {}


def translates(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function, which returns the operation's outputs, for the operations `names`."""

    def register(rule: Rule) -> Rule:
        RULES.update({OperationCode[name]: rule for name in names})
        return rule

    return register


@dataclass(frozen=True)
class ValueCheck:
    """A rule for the elements of some of an operation's inputs, which the graph's operator does not have."""

    operation: Operation
    operands: Sequence[Operand]
    problem: Callable[..., str]  # takes a list of numbers for each operand, and gives "" if they are valid

    def problem_with(self, inputs: Mapping[Operand, Array | None]) -> str:
        arrays = [inputs[x] if x.data is None else typed(x.data, x.type, x.type.dimensions) for x in self.operands]
        return self.problem(*(np.ravel(array).tolist() for array in arrays if array is not None))


@dataclass(frozen=True)
class Translation:
    graph: Model  # its inputs are those of the NNAPI model that are not omitted
    sources: Sequence[Sequence[Source]]  # for each operator of each subgraph
    checks: Sequence[ValueCheck]  # for each execution, as they read inputs of the model


class Question(Exception):
    """`probe` computes the operand, unless that is an input of the model."""

    def __init__(self, operand: Operand, topic: Topic, probe: Translation | None) -> None:
        super().__init__(f"the {topic if isinstance(topic, str) else f'size along axis {topic}'} of {operand}")
        self.operand, self.topic, self.probe = operand, topic, probe

    def answer(self, array: Array) -> Any:
        if isinstance(self.topic, int):
            return array.shape[self.topic]
        return array.tobytes() if self.topic == "value" else array.ndim


def declared_sizes(operand: Operand) -> Sizes:
    type = operand.type
    return tuple(size or None for size in type.dimensions) if type.dimensions or not type.is_tensor else None


def declared(operand: Operand) -> Tensor:
    tensor = Tensor(f"operand_{operand.index}", DTYPES[operand.type.code], (), operand.quantization)
    return with_sizes(tensor, declared_sizes(operand))


def narrowed(sizes: Sizes, operand: Operand) -> Sizes:
    """`sizes` with what the operand's declaration adds to them."""
    stated = declared_sizes(operand)
    if sizes is None or stated is None:
        return stated if sizes is None else sizes
    pairs = list(zip(sizes, stated, strict=False))
    if len(sizes) != len(stated) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ModelError(f"{operand} cannot have the shape {list(sizes)}")
    return tuple(other if size is None else size for size, other in pairs)


def require_quantization(operand: Operand, like: Tensor) -> None:
    if operand.quantization != like.quantization:
        raise ModelError(f"{operand} must have the scale {like.scale} and the zero point {like.zero_point}")


@dataclass
class Scope:
    """A model being translated: the main one, or one that IF or WHILE runs."""

    model: Definition
    answers: Answers
    callees: list[tuple[Subgraph, list[Source]]] = field(default_factory=list)  # shared; the first is subgraph 1
    caller: "Scope | None" = None
    passed: Mapping[Operand, Operand] = field(default_factory=dict)  # inputs that are the caller's operands throughout
    builder: Builder = field(default_factory=Builder)
    values: dict[Operand, Value | None] = field(default_factory=dict)
    checks: list[ValueCheck] = field(default_factory=list)

    def declare_input(self, operand: Operand, sizes: Sizes) -> None:
        tensor = with_sizes(declared(operand), narrowed(sizes, operand))
        self.values[operand] = Value(self.builder, self.builder.input(tensor))

    def value_of(self, operand: Operand) -> Value | None:
        if operand not in self.values and operand.lifetime is Lifetime.CONSTANT and operand.data is not None:
            array = np.require(typed(operand.data, operand.type, operand.type.dimensions), requirements="A")
            array = as_truths(array) if array.dtype == bool else array
            self.values[operand] = Value(self.builder, self.builder.add(declared(operand).with_value(array)))
        return self.values.get(operand)

    def ask(self, operand: Operand, topic: Topic) -> Any:
        value = self.value_of(operand)
        assert value is not None
        if topic == "value" and value.tensor.value is not None:
            return value.tensor.value.tobytes()
        if topic == "rank" and value.sizes is not None:
            return len(value.sizes)
        if isinstance(topic, int) and value.sizes is not None and value.sizes[topic] is not None:
            return value.sizes[topic]
        if self.caller is not None:
            if operand not in self.passed:
                wanted = Question(operand, topic, None)
                raise UnsupportedError(f"within IF or WHILE, {wanted} must be a constant, declared, or passed in")
            return self.caller.ask(self.passed[operand], topic)
        if (operand, topic) not in self.answers:
            raise Question(operand, topic, None if operand.lifetime is Lifetime.INPUT else self.finish([value]))
        return self.answers[operand, topic]

    def guard_answers(self) -> None:
        """Make the first output fail in a run that would answer otherwise. A file has nobody to translate it anew."""
        agreements = []
        for (operand, topic), answer in self.answers.items():
            value = self.values[operand]
            assert value is not None
            if topic == "value":
                found, answer = value.reshape(-1), np.frombuffer(answer, operand.type.dtype)
                found = found.cast(DType.FLOAT32 if found.dtype.is_float else DType.INT32)
            else:
                found = value.shape().shape() if topic == "rank" else value.shape().take([topic])
            agreements.append(found.compare("EQUAL", answer))
        agrees = agreements[0].join(*agreements[1:], axis=0).reduce("REDUCE_ALL", 0)
        name = "_and_".join(dict.fromkeys(f"operand_{operand.index}" for operand, _ in self.answers))
        truth = Value(
            self.builder, self.builder.add(replace(BOOLEAN, name=f"{name}_as_when_saved").with_value(np.ones(1, bool)))
        )
        zero = self.builder.constant_value(0)
        output = self.values[self.model.outputs[0]]
        assert output is not None
        self.values[self.model.outputs[0]] = output.where(self.builder.guarded(zero, agrees, truth, ""), 0)

    def run(self, is_guarded: bool = False) -> list[Value]:
        """Translate the operations. Returns the outputs, each of which an operator of its own writes."""
        for operation in self.model.operations:
            self.builder.source = Source(operation)
            try:
                call = Call(self, operation)
                call.require_ranks()
                results = RULES[operation.code](call)
                results = [results] if isinstance(results, Value) else results
                if len(results) != len(operation.outputs):
                    raise ModelError(f"it has {len(operation.outputs)} output(s) but gives {len(results)}")
                for operand, result in zip(operation.outputs, results, strict=True):
                    self.values[operand] = self._stored(result, operand)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"{operation}: {Fault.of(error).problem}") from None
        if is_guarded and self.answers:
            self.guard_answers()
        outputs: list[Value] = []
        for operand in self.model.outputs:
            value = self.values[operand]
            assert value is not None
            if value.tensor.data is not None or value.index in self.builder.inputs or value in outputs:
                value = self.builder.copy(value)
            self.builder.tensors[value.index] = replace(value.tensor, name=f"operand_{operand.index}")
            outputs.append(value)
        return outputs

    def finish(self, outputs: Sequence[Value]) -> Translation:
        subgraphs, sources = zip(self.builder.traced(outputs), *self.callees, strict=True)
        return Translation(Model(subgraphs, description="Translated from NNAPI by nnkiln"), sources, self.checks)

    def _stored(self, result: Value, operand: Operand) -> Value:
        """A rule's result in the operand's own type."""
        wanted = declared(operand)
        if result.is_quantized and operand.lifetime is Lifetime.OUTPUT:
            require_quantization(operand, result.tensor)
        result = result.quantized(wanted).cast(wanted.dtype)
        tensor = with_sizes(result.tensor, narrowed(result.sizes, operand))
        if is_static(tensor):
            require_addressable(operand, tensor.shape)
        if not tensor.name.startswith("operand_"):  # else the operation passed its input on
            tensor = replace(tensor, name=wanted.name, quantization=wanted.quantization)
        self.builder.tensors[result.index] = tensor
        return result


class Call:
    """One operation, as its rule sees it. float16 inputs come as float32, and a float result may go to any output."""

    def __init__(self, scope: Scope, operation: Operation) -> None:
        self.scope, self.operation, self.builder = scope, operation, scope.builder
        self.name = operation.code.name
        self.count = len(operation.inputs)

    def optional(self, position: int) -> Value | None:
        value = self.scope.value_of(self.operation.inputs[position]) if position < self.count else None
        return value.cast(DType.FLOAT32) if value and value.dtype is DType.FLOAT16 else value

    def __getitem__(self, position: int) -> Value:
        return self.optional(position) or self.reject(f"input {position} cannot be omitted")

    def array(self, position: int) -> Array:
        """The elements of an input that the graph needs as a constant, flattened."""
        return np.frombuffer(self._ask(position, "value"), self.operation.inputs[position].type.dtype)

    def integer(self, position: int, default: int = 0) -> int:
        return int(self.array(position)[0]) if position < self.count else default

    def integers(self, position: int, count: int) -> list[int]:
        return [self.integer(at) for at in range(position, position + count)]

    def real(self, position: int) -> float:
        return float(self.array(position)[0])

    def flag(self, position: int) -> bool:
        return bool(self.integer(position))

    def positive(self, position: int, what: str) -> Any:
        number = self.array(position)[0].item()
        self.require(number > 0, f"{what}, input {position}, must be positive, not {number}")
        return number

    def rank(self, position: int) -> int:
        return int(self._ask(position, "rank"))

    def require_rank(self, position: int, rank: int) -> None:
        self.require(self.rank(position) == rank, f"{self.operation.inputs[position]} must have rank {rank}")

    def require_ranks(self) -> None:
        """The signature's limits, on ranks that the declarations may have left open."""
        for position, (operand, slot) in enumerate(slotted_inputs(self.operation)):
            value = self.scope.value_of(operand) if slot.ranks else None
            if value and (problem := slot.rank_problem(len(value.sizes or ()))):
                self.reject(f"input {position}, {operand}, {problem}")

    def check_values(self, positions: Sequence[int], problem: Callable[..., str]) -> None:
        """Constants are checked now, and inputs of the main model at each execution. Computed values are not."""
        check = ValueCheck(self.operation, [self.operation.inputs[position] for position in positions], problem)
        lifetimes = {operand.lifetime for operand in check.operands} - {Lifetime.CONSTANT}
        if not lifetimes:
            found = check.problem_with({})
            self.require(not found, found)
        elif lifetimes == {Lifetime.INPUT} and self.scope.caller is None:
            self.scope.checks.append(check)

    def size(self, position: int, axis: int) -> int:
        return int(self._ask(position, self.axis(position, axis)))

    def axis(self, position: int, axis: int) -> int:
        """`axis` of an input, counted from the front."""
        rank = self.rank(position)
        self.require(-rank <= axis < rank, f"{self.operation.inputs[position]} has no axis {axis}")
        return axis % rank

    def activation(self, position: int) -> str:
        code = self.integer(position)
        return _ACTIVATIONS[FuseCode(code)] if 0 <= code <= max(FuseCode) else self.reject(f"{code} is no FuseCode")

    def output(self, position: int = 0) -> Tensor:
        """An output's type, as the operator that computes it should give it."""
        tensor = declared(self.operation.outputs[position])
        return replace(tensor, dtype=DType.FLOAT32) if tensor.dtype is DType.FLOAT16 else tensor

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.reject(problem)

    def reject(self, problem: str) -> NoReturn:
        raise ModelError(problem)

    def _ask(self, position: int, topic: Topic) -> Any:
        operand = self.operation.inputs[position]
        self.require(self.scope.value_of(operand), f"input {position} cannot be omitted")
        return self.scope.ask(operand, topic)


class Layout:
    """The layout that an operation's flag at `position` gives its images. Rules work in NHWC."""

    def __init__(self, call: Call, position: int) -> None:
        self._call, self._is_nchw = call, call.flag(position)

    def image(self, position: int = 0) -> Value:
        x = self._call[position]
        if x.sizes is not None:
            self._call.require_rank(position, 4)
        return x.transpose(*TO_NHWC) if self._is_nchw else x

    def axis(self, axis: int) -> int:
        """Where an axis of NHWC lies."""
        return TO_NHWC[axis] if self._is_nchw else axis

    def size(self, axis: int) -> int:
        """The size of the first input along an axis of NHWC."""
        return self._call.size(0, self.axis(axis))

    def restored(self, x: Value) -> Value:
        return x.transpose(*TO_NCHW) if self._is_nchw else x


def translate(
    model: Definition,
    shapes: Sequence[Sizes] | None = None,
    answers: Answers | None = None,
    is_guarded: bool = False,
) -> Translation:
    """The graph for inputs of `shapes`, where None is an omitted one; or for the inputs as they are declared.

    One that `is_guarded` checks for itself that `answers` hold.
    """
    scope = Scope(model, answers or {})
    for position, operand in enumerate(model.inputs):
        if shapes is None or shapes[position] is not None:
            scope.declare_input(operand, None if shapes is None else shapes[position])
    return scope.finish(scope.run(is_guarded))
