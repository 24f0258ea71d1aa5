"""Small NNAPI models for tests.

net = Net()
x = net.input(F32, 2, 3)
y = net.op("ADD", [x, [1.0, 2.0, 3.0], 0], F32)    # anything but an operand is a constant, and None is omitted
compiled(net.finish(y), device).run(array)
"""

import numpy as np
import pytest

from nnkiln import nnapi
from nnkiln.nnapi import OperandCode, OperandType, ResultCode

F32, F16, I32 = OperandCode.TENSOR_FLOAT32, OperandCode.TENSOR_FLOAT16, OperandCode.TENSOR_INT32
U8, S8, BOOLS = OperandCode.TENSOR_QUANT8_ASYMM, OperandCode.TENSOR_QUANT8_ASYMM_SIGNED, OperandCode.TENSOR_BOOL8
CONDITION = OperandType(BOOLS, [1])


class Operand(int):
    pass


class Net:
    def __init__(self):
        self.model, self.inputs = nnapi.Model(), []

    def operand(self, type):
        type = type if isinstance(type, OperandType) else OperandType(type)
        return Operand(self.model.add_operand(type.code, type.dimensions, type.scale, type.zero_point))

    def input(self, code, *dimensions, scale=0.0, zero_point=0):
        self.inputs.append(self.operand(OperandType(code, dimensions, scale, zero_point)))
        return self.inputs[-1]

    def constant(self, value, *type):
        if isinstance(value, Operand):
            return value
        if value is None:
            self.model.set_operand_value(index := self.operand(*type or [F32]), None)
        elif isinstance(value, nnapi.Model):
            self.model.set_operand_value_from_model(index := self.operand(OperandCode.MODEL), value)
        else:
            index = self.model.add_constant(value, *type)
        return Operand(index)

    def op(self, name, inputs, *types):
        """The output, or the list of them. A type is an `OperandType`, or just a code for an unknown rank."""
        numbers, outputs = [self.constant(value) for value in inputs], [self.operand(type) for type in types]
        self.model.add_operation(nnapi.OperationCode[name], numbers, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def finish(self, *outputs):
        self.model.identify_inputs_and_outputs(self.inputs, outputs)
        self.model.finish()
        return self.model


def compiled(model, device=None):
    compilation = nnapi.Compilation(model, device and [device])
    compilation.finish()
    return compilation


def doubler(*dimensions):
    """y = x + x"""
    net = Net()
    x = net.input(F32, *dimensions)
    return net.finish(net.op("ADD", [x, x, 0], OperandType(F32, dimensions)))


def counter():
    """Counts in steps of its first input up to its second, which takes for ever if the step is 0."""
    one, parts = OperandType(F32, [1]), []
    for is_body in (False, True):
        net = Net()
        total, step, end = (net.input(F32, 1) for _ in range(3))
        parts.append(
            net.finish(net.op("ADD", [total, step, 0], one) if is_body else net.op("LESS", [total, end], CONDITION))
        )
    net = Net()
    return net.finish(net.op("WHILE", [*parts, [0.0], net.input(F32, 1), net.input(F32, 1)], one))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def fails(code, message=""):
    return pytest.raises(nnapi.Error, match=f"^{ResultCode[code].name}: .*{message}")
