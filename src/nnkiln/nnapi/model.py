"""A model under construction, and then finished."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnkiln import graph
from nnkiln.backends import reference
from nnkiln.formats.converting import from_nnapi
from nnkiln.graph import Array, Quantization
from nnkiln.nnapi.codes import MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES, OperandCode, OperationCode
from nnkiln.nnapi.device import Device, checked_devices
from nnkiln.nnapi.errors import (
    bad_data,
    listed,
    member,
    require_data,
    require_index,
    require_object,
    require_state,
    unsigned,
    with_result_codes,
)
from nnkiln.nnapi.memory import Memory
from nnkiln.nnapi.operands import Definition, Lifetime, Operand, OperandType, Operation, array_of, bytes_of
from nnkiln.nnapi.plan import Plan, input_arrays
from nnkiln.nnapi.support import supported_operations
from nnkiln.nnapi.translation import Question, translate
from nnkiln.nnapi.validation import check_operation, checked_order

_SCALAR_CODES = {"b": OperandCode.BOOL, "i": OperandCode.INT32, "f": OperandCode.FLOAT32}
_TENSOR_CODES = {"b": OperandCode.TENSOR_BOOL8, "i": OperandCode.TENSOR_INT32, "f": OperandCode.TENSOR_FLOAT32}


class Model:
    """Operands, which are known by their indices, and operations on them. Once finished, it cannot change."""

    def __init__(self) -> None:
        self._definition = Definition()
        self._finished = False
        self._invalid = False

    def add_operand(self, code: int, dimensions: Sequence[int] = (), scale: float = 0.0, zero_point: int = 0) -> int:
        """Returns the new operand's index. See `OperandType` for the arguments."""
        self._require_open()
        operands = self._definition.operands
        operands.append(Operand(len(operands), OperandType(code, dimensions, scale, zero_point)))
        return len(operands) - 1

    def add_constant(self, value: ArrayLike, code: int | None = None, scale: float = 0.0, zero_point: int = 0) -> int:
        """Add an operand that holds a copy of `value`. Without a `code` it is of bool, int32 or float32."""
        array = array_of(value, "the constant")
        if code is None:
            require_data(array.dtype.kind in _TENSOR_CODES, f"a constant of {array.dtype} needs its operand code")
            code = (_TENSOR_CODES if array.ndim else _SCALAR_CODES)[array.dtype.kind]
        type = OperandType(code, array.shape, scale, zero_point)
        data = bytes_of(array.copy() if array.dtype == type.dtype else array.tolist(), type, "the constant")
        index = self.add_operand(code, array.shape, scale, zero_point)
        self._set_constant(self._operand(index), data)
        return index

    def set_operand_value(self, index: int, value: Any) -> None:
        """Make an operand a constant, from an array, numbers or raw bytes; or with None, an omitted one."""
        operand = self._operand(index)
        if value is None:
            operand.lifetime, operand.data, operand.model = Lifetime.OMITTED, None, None
            return
        data = bytes_of(value, operand.type, str(operand))
        if isinstance(value, np.ndarray) and value.ndim > 1 and value.shape != operand.type.dimensions:
            raise bad_data(f"{operand} cannot hold an array of the shape {list(value.shape)}")
        borrowed = data.size > MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES
        self._set_constant(operand, data if borrowed else data.copy(), borrowed)

    def set_operand_value_from_memory(self, index: int, memory: Memory, offset: int, length: int) -> None:
        require_object(memory, Memory)
        self._set_constant(self._operand(index), memory._region(offset, length))

    def set_operand_value_from_model(self, index: int, model: "Model") -> None:
        """Give a MODEL operand its finished model: a branch of IF, or the condition or body of WHILE."""
        require_object(model, Model)
        model._require_finished()
        operand = self._operand(index)
        require_data(operand.type.code is OperandCode.MODEL, f"{operand} is no MODEL")
        operand.lifetime, operand.model = Lifetime.MODEL, model._definition

    def set_operand_symm_per_channel_quant_params(self, index: int, channel_dim: int, scales: ArrayLike) -> None:
        operand = self._operand(index)
        channel_dim, dimensions = unsigned(channel_dim, "the channels' dimension"), operand.type.dimensions
        channels = Quantization.of(array_of(scales, "the list of scales"), axis=channel_dim)
        require_data(operand.type.code is OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL, f"{operand} is not per channel")
        require_data(channel_dim < len(dimensions), f"{operand} has no dimension {channel_dim}")
        count = channels.scales.size
        require_data(0 < count == dimensions[channel_dim], f"{operand} has not {count} channels along {channel_dim}")
        positive = np.isfinite(channels.scales) & (channels.scales > 0)
        require_data(positive.all(), f"each scale of {operand} must be positive")
        operand.channels = channels

    def add_operation(self, code: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Operations may be added in any order."""
        self._require_open()
        operations = self._definition.operations
        operands = self._operands(inputs), self._operands(outputs)
        operation = Operation(len(operations), member(OperationCode, code), *operands)
        check_operation(operation)
        operations.append(operation)

    def identify_inputs_and_outputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._require_open()
        ends = self._operands(inputs), self._operands(outputs)
        require_data(all(ends), "a model needs at least one input and one output")
        lifetimes: dict[Operand, Lifetime] = {}
        for operands, lifetime in zip(ends, (Lifetime.INPUT, Lifetime.OUTPUT), strict=True):
            for operand in operands:
                current = lifetimes.get(operand, operand.lifetime)
                if current is not Lifetime.TEMPORARY or operand.type.code is OperandCode.MODEL:
                    raise bad_data(f"{operand} cannot be {lifetime.value}: it is {current.value}")
                lifetimes[operand] = lifetime
        for operand, lifetime in lifetimes.items():
            operand.lifetime = lifetime
        self._definition.inputs, self._definition.outputs = ends

    def relax_computation_float32_to_float16(self, allow: bool) -> None:
        """A permission that only an OpenCL device with half-precision arithmetic uses."""
        self._require_open()
        self._definition.is_relaxed = bool(allow)

    def finish(self) -> None:
        """Check the model as a whole. If that fails, the model is of no further use."""
        self._require_open()
        self._invalid = True
        definition = self._definition
        definition.operations = checked_order(definition)
        for operand in definition.operands:
            if operand.borrowed and operand.data is not None:
                operand.data, operand.borrowed = operand.data.copy(), False
        self._finished, self._invalid = True, False

    def supported_operations(self, devices: Sequence[Device]) -> list[bool]:
        """For each operation, in the order of adding, whether one of `devices` runs it by itself."""
        self._require_finished()
        answers = [supported_operations(self._definition, device) for device in checked_devices(devices)]
        return [any(each) for each in zip(*answers, strict=True)]

    def to_graph(self, inputs: Sequence[Any] | None = None) -> graph.Model:
        """The model as `nnkiln.compile` and `nnkiln.save` take it.

        `inputs` are examples, as `Compilation.run` takes them. They fix the shapes that the model leaves open and the
        values of inputs that the graph needs as constants, such as a stride; a run with another fails. An input
        that is None is dropped.
        """
        self._require_finished()
        definition = self._definition
        with with_result_codes():
            if inputs is not None:
                examples = input_arrays(definition, listed(inputs, "examples"))
                return from_nnapi(Plan(definition, reference.NAME).graph_for(examples))
            try:
                return from_nnapi(translate(definition).graph)
            except Question as question:
                raise bad_data(f"the graph depends on {question}: pass example inputs") from None

    def _require_open(self) -> None:
        require_state(not self._finished, "the model is finished")
        require_state(not self._invalid, "the model failed to finish")

    def _require_finished(self) -> None:
        require_state(self._finished, "the model is not finished")

    def _operand(self, index: int) -> Operand:
        self._require_open()
        require_index(index, len(self._definition.operands), "operand")
        return self._definition.operands[index]

    def _operands(self, indices: Sequence[int]) -> tuple[Operand, ...]:
        return tuple(map(self._operand, listed(indices, "operands")))

    def _set_constant(self, operand: Operand, data: Array, borrowed: bool = False) -> None:
        needed = operand.type.nbytes
        require_data(operand.type.code is not OperandCode.MODEL, f"{operand} takes its value from a model")
        require_data(needed, f"{operand} cannot be a constant while its shape is not known")
        require_data(data.size == needed, f"{operand} takes {needed} bytes, not {data.size}")
        operand.lifetime, operand.data, operand.borrowed = Lifetime.CONSTANT, data, borrowed
