"""The rules that an operation must meet when it is added, and a model when it is finished."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from nnkiln.graph import Shape
from nnkiln.nnapi.codes import OperandCode, OperationCode
from nnkiln.nnapi.errors import bad_data, require_data
from nnkiln.nnapi.operands import Definition, Lifetime, Operand, Operation, merged, same_elements
from nnkiln.nnapi.signatures import PER_CHANNEL, S8, U8, Signature, Slot, signatures

_CONTROL_FLOW = (OperationCode.IF, OperationCode.WHILE)


def check_operation(operation: Operation) -> None:
    for position, (operand, slot) in enumerate(slotted_inputs(operation)):
        if not slot.is_rank_deferred and (problem := slot.rank_problem(len(operand.type.dimensions))):
            _reject(operation, f"input {position}, {operand}, {problem}")
    if rule := _RULES.get(operation.code):
        rule(operation)


def slotted_inputs(operation: Operation) -> list[tuple[Operand, Slot]]:
    """Each input with its place in the operation's signature. IF and WHILE have none."""
    if operation.code in _CONTROL_FLOW:
        return []
    return list(zip(operation.inputs, _signature_of(operation).inputs, strict=True))


def product_of_scales(a: Operand, b: Operand) -> float:
    """In float32, as Android has it."""
    with np.errstate(over="ignore"):
        return float(np.float32(a.type.scale) * np.float32(b.type.scale))


def product_scale_problem(operation: Operation) -> str:
    """Android's quantised MUL can only scale its product down."""
    (a, b, _), (output,) = operation.inputs, operation.outputs
    least = product_of_scales(a, b)
    return "" if output.type.scale > least else f"the scale of {output} must be above {least}, the inputs' product"


def may_omit_an_input(model: Definition) -> bool:
    """Whether an execution can leave out one of the model's inputs, and so change what the model computes."""
    return any(
        slot.optional and operand.lifetime is Lifetime.INPUT
        for operation in model.operations
        for operand, slot in slotted_inputs(operation)
    )


def checked_order(model: Definition) -> list[Operation]:
    """Check the whole model. Returns its operations, each after those that compute its inputs."""
    require_data(model.operations, "the model has no operation")
    require_data(model.outputs, "the model has no output: identify its inputs and outputs first")
    _check_operands(model)
    writers: dict[Operand, Operation] = {}
    for operation in model.operations:
        check_operation(operation)  # its operands may have been given values or scales since it was added
        for operand in operation.outputs:
            if operand.lifetime not in (Lifetime.TEMPORARY, Lifetime.OUTPUT):
                _reject(operation, f"it writes {operand}, which is {operand.lifetime.value}")
            if operand in writers:
                _reject(operation, f"it writes {operand}, which {writers[operand]} writes too")
            writers[operand] = operation
    for operand in model.operands:
        if operand.lifetime in (Lifetime.TEMPORARY, Lifetime.OUTPUT) and operand not in writers:
            raise bad_data(f"{operand} is no input, has no value, and no operation writes it")
    return _sorted(model.operations, writers)


def _check_operands(model: Definition) -> None:
    ends = dict.fromkeys(model.inputs, Lifetime.INPUT) | dict.fromkeys(model.outputs, Lifetime.OUTPUT)
    for operand in model.operands:
        type, lifetime = operand.type, operand.lifetime
        if ends.get(operand, lifetime) is not lifetime:
            raise bad_data(f"{operand} is both {ends[operand].value} and {lifetime.value}")
        if lifetime in (Lifetime.INPUT, Lifetime.OUTPUT) and operand not in ends:
            raise bad_data(f"{operand} was {lifetime.value}: identify the inputs and outputs only once")
        if type.code is PER_CHANNEL and operand.channels is None:
            raise bad_data(f"{operand} has not been given the scales of its channels")
        if type.code is OperandCode.TENSOR_INT32 and (type.zero_point or not 0 <= type.scale < math.inf):
            raise bad_data(f"{operand} cannot have the scale {type.scale} and the zero point {type.zero_point}")


def _sorted(operations: Sequence[Operation], writers: dict[Operand, Operation]) -> list[Operation]:
    awaited = {op: {writers[operand] for operand in op.inputs if operand in writers} for op in operations}
    readers = defaultdict(list)
    for operation, others in awaited.items():
        for other in others:
            readers[other].append(operation)
    ready, order = [operation.index for operation in operations if not awaited[operation]], []
    while ready:
        order.append(operations[heapq.heappop(ready)])
        for reader in readers[order[-1]]:
            awaited[reader].remove(order[-1])
            if not awaited[reader]:
                heapq.heappush(ready, reader.index)
    for operation in operations:
        if awaited[operation]:
            _reject(operation, "its inputs depend on a cycle of operations")
    return order


def _reject(operation: Operation, problem: str) -> NoReturn:
    raise bad_data(f"{operation}: {problem}")


def _signature_of(operation: Operation) -> Signature:
    inputs, outputs = len(operation.inputs), len(operation.outputs)
    candidates = signatures(operation.code, inputs, outputs)
    if not candidates:
        _reject(operation, f"it has no form with {inputs} input(s) and {outputs} output(s)")
    for position, operand in enumerate(operation.inputs + operation.outputs):
        slots = [each.inputs[position] if position < inputs else each.outputs[position - inputs] for each in candidates]
        candidates = [each for each, slot in zip(candidates, slots, strict=True) if operand.type.code in slot.types]
        if not candidates:
            place = f"input {position}" if position < inputs else f"output {position - inputs}"
            allowed = dict.fromkeys(type.name for slot in slots for type in slot.types)
            _reject(operation, f"{place}, {operand}, must be {' or '.join(allowed)}")
    return candidates[0]


def _check_channel_axis(operation: Operation) -> None:
    weights, axis = operation.inputs[1], 3 if operation.code is OperationCode.DEPTHWISE_CONV_2D else 0
    if weights.channels and weights.channels.axis != axis:
        _reject(operation, f"the filter, {weights}, must have its scales along dimension {axis}")


def _check_fully_connected(operation: Operation) -> None:
    source, weights, bias = operation.inputs[:3]
    units, depth = weights.type.dimensions or (0, 0)
    if merged(bias.type.dimensions, (units,)) is None:
        _reject(operation, f"the bias, {bias}, must have an element for each row of {weights}")
    if depth and source.type.dimensions and math.prod(source.type.dimensions) % depth:
        _reject(operation, f"{source} does not divide into rows as long as those of {weights}")


def _check_cast(operation: Operation) -> None:
    (source,), (output,) = operation.inputs, operation.outputs
    if merged(source.type.dimensions, output.type.dimensions) is None:
        _reject(operation, f"{source} and {output} must have the same shape")


def _check_mul(operation: Operation) -> None:
    if operation.outputs[0].type.code is U8 and (problem := product_scale_problem(operation)):
        _reject(operation, problem)


def _check_moved(operation: Operation, sources: Sequence[Operand], added_axes: int = 0) -> None:
    """The output holds elements of `sources`, which all have one rank."""
    (output,) = operation.outputs
    rank = max(len(output.type.dimensions) - added_axes, 0)
    for source in sources:
        if output.type.code in (U8, S8) and not same_elements(source.type, output.type):
            _reject(operation, f"{source} and {output} must have the same scale and zero point")
        rank = rank or len(source.type.dimensions)
        if len(source.type.dimensions) not in (0, rank):
            _reject(operation, f"{source} must have rank {rank}")


def _check_shape(operation: Operation, operand: Operand, dimensions: Shape) -> None:
    if merged(operand.type.dimensions, dimensions) is None:
        _reject(operation, f"{operand} must have the shape {list(dimensions)}")


def _check_pack(operation: Operation) -> None:
    _check_moved(operation, operation.inputs[1:], added_axes=1)


def _check_reverse(operation: Operation) -> None:
    _check_moved(operation, operation.inputs[:1])
    _check_shape(operation, operation.inputs[1], (1,))


def _check_mirror_pad(operation: Operation) -> None:
    source, widths, _ = operation.inputs
    _check_moved(operation, [source])
    _check_shape(operation, widths, (len(source.type.dimensions), 2))


def _referenced(operation: Operation, position: int) -> Definition:
    operand = operation.inputs[position]
    if operand.type.code is not OperandCode.MODEL or operand.model is None:
        _reject(operation, f"input {position}, {operand}, must be a MODEL that has been given its value")
    return operand.model


def _check_condition(operation: Operation, operand: Operand) -> None:
    if operand.type.code is not OperandCode.TENSOR_BOOL8 or operand.type.dimensions != (1,):
        _reject(operation, f"the condition, {operand}, must be TENSOR_BOOL8[1]")


def _check_alike(operation: Operation, given: Sequence[Operand], expected: Sequence[Operand], what: str) -> None:
    if len(given) != len(expected):
        _reject(operation, f"there are {len(given)} operand(s) for the {len(expected)} {what}")
    for a, b in zip(given, expected, strict=True):
        alike = same_elements(a.type, b.type) and a.channels == b.channels and a.type.code is not OperandCode.MODEL
        if not alike or merged(a.type.dimensions, b.type.dimensions) is None:
            _reject(operation, f"{a} differs in type, shape or scale from {b} among the {what}")


def _check_if(operation: Operation) -> None:
    if len(operation.inputs) < 3 or not operation.outputs:
        _reject(operation, "it takes a condition and two models, and gives at least one output")
    _check_condition(operation, operation.inputs[0])
    for position, name in ((1, "then"), (2, "else")):
        branch = _referenced(operation, position)
        _check_alike(operation, operation.inputs[3:], branch.inputs, f"inputs of the {name} model")
        _check_alike(operation, operation.outputs, branch.outputs, f"outputs of the {name} model")


def _check_while(operation: Operation) -> None:
    if len(operation.inputs) < 3 or not operation.outputs:
        _reject(operation, "it takes two models and at least one more input, and gives at least one output")
    condition, body = _referenced(operation, 0), _referenced(operation, 1)
    _check_alike(operation, operation.inputs[2:], condition.inputs, "inputs of the condition model")
    _check_alike(operation, operation.inputs[2:], body.inputs, "inputs of the body")
    if len(condition.outputs) != 1:
        _reject(operation, "the condition model must have one output")
    _check_condition(operation, condition.outputs[0])
    _check_alike(operation, body.outputs, body.inputs[: len(body.outputs)], "inputs of the body")
    _check_alike(operation, operation.outputs, body.outputs[: len(operation.outputs)], "outputs of the body")


_RULES: dict[OperationCode, Callable[[Operation], None]] = {
    OperationCode.CONV_2D: _check_channel_axis,
    OperationCode.DEPTHWISE_CONV_2D: _check_channel_axis,
    OperationCode.GROUPED_CONV_2D: _check_channel_axis,
    OperationCode.TRANSPOSE_CONV_2D: _check_channel_axis,
    OperationCode.FULLY_CONNECTED: _check_fully_connected,
    OperationCode.CAST: _check_cast,
    OperationCode.MUL: _check_mul,
    OperationCode.PACK: _check_pack,
    OperationCode.MIRROR_PAD: _check_mirror_pad,
    OperationCode.REVERSE: _check_reverse,
    OperationCode.IF: _check_if,
    OperationCode.WHILE: _check_while,
}
