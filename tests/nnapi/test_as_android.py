"""What Android's code accepts and refuses, at which call and with which result code, where its header does not tell."""

import os
import tempfile
from contextlib import ExitStack

import numpy as np
import pytest
from nnapi.library import NULL, counted, ffi, operand_type
from nnapi.models import F32, I32, S8, U8, Net, compiled, doubler, fails, floats

from nnkiln import nnapi
from nnkiln.nnapi import OperandCode, OperandType, OperationCode, ResultCode

U16 = OperandCode.TENSOR_QUANT16_ASYMM
IMAGE, MATRIX = OperandType(F32, [1, 4, 4, 1]), OperandType(F32, [2, 3])
FILTER, BIAS = floats(1, 2, 2, 1), [0.0]


def bytes_type(*dimensions, scale=0.5, code=U8):
    return OperandType(code, dimensions, scale)


def one_operation(name, inputs, output):
    """Each `OperandType` among `inputs` is an input of the model. Returns the model, and ones for those."""
    net, types = Net(), [x for x in inputs if isinstance(x, OperandType)]
    inputs = [net.constant(None, I32) if x is None else x for x in inputs]
    operands = [
        net.input(x.code, *x.dimensions, scale=x.scale, zero_point=x.zero_point) if isinstance(x, OperandType) else x
        for x in inputs
    ]
    return net.finish(net.op(name, operands, output)), [np.ones(type.dimensions, type.dtype) for type in types]


@pytest.mark.parametrize("from_memory", [False, True])
@pytest.mark.parametrize("given", [(F32, [2]), (U8, [2], 9.0, 7), (I32, [2], -1.0, 3)])
def test_only_the_dimensions_of_a_given_type_count(given, from_memory):
    net, type = Net(), OperandType(*given)
    x = net.input(U8, 0, scale=0.5, zero_point=1)
    execution = nnapi.Execution(compiled(net.finish(net.op("ADD", [x, x, 0], bytes_type(0, scale=1.0)))))
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes([3, 11, 0, 0]))
        memory = nnapi.Memory.from_fd(4, 3, file.fileno())
        result = bytearray(2)
        if from_memory:
            execution.set_input_from_memory(0, memory, 0, 2, type)
            execution.set_output_from_memory(0, memory, 2, 2, type)
        else:
            execution.set_input(0, bytes([3, 11]), type)
            execution.set_output(0, result, type)
        execution.compute()
        assert list(os.pread(file.fileno(), 2, 2) if from_memory else result) == [2, 10]


@pytest.mark.parametrize(
    ("name", "inputs", "output", "message"),
    [
        ("MUL", [bytes_type(2), bytes_type(2), 0], bytes_type(2, scale=0.25), "must be above 0.25"),
        ("PACK", [0, MATRIX, IMAGE], F32, "must have rank 2"),
        ("PACK", [0, MATRIX, MATRIX], OperandType(F32, [0, 0, 0, 0]), "must have rank 3"),
        ("REVERSE", [MATRIX, [0]], OperandType(F32, [6]), "must have rank 1"),
        ("REVERSE", [MATRIX, [0, 1]], F32, r"must have the shape \[1\]"),
        ("MIRROR_PAD", [MATRIX, [[1, 1]], 0], F32, r"must have the shape \[2, 2\]"),
        ("MIRROR_PAD", [MATRIX, [[1, 1, 1], [1, 1, 1]], 0], F32, r"must have the shape \[2, 2\]"),
        ("MIRROR_PAD", [MATRIX, [[1, 1], [1, 1]], 0], OperandType(F32, [0]), "must have rank 1"),
    ],
)
def test_refused_when_added(name, inputs, output, message):
    with fails("BAD_DATA", message):
        one_operation(name, inputs, output)


@pytest.mark.parametrize(
    ("name", "inputs", "output", "message"),
    [
        ("STRIDED_SLICE", [MATRIX, [1, 0], [0, 3], [-1, 1], 0, 0, 1], F32, "stride must be positive"),
        ("STRIDED_SLICE", [MATRIX, [0, 0], [2, 3], [1, 1], 0, 0, 1], F32, "one element, not 2"),
        ("STRIDED_SLICE", [MATRIX, [-1, 0], [0, 3], [1, 1], 0, 0, 1], F32, "one element, not 0"),
        ("STRIDED_SLICE", [MATRIX, [0, 0], [1, 1], [1, 1], 0, 2, 2], F32, "one element, not 3"),
        ("STRIDED_SLICE", [MATRIX, OperandType(I32, [2]), [1, 3], [1, 1], 0, 0, 1], F32, "one element, not 0"),
        ("STRIDED_SLICE", [MATRIX, [0], [1], [1], 0, 0, 0], F32, "must each have 2"),
        ("MUL", [bytes_type(2, code=S8)] * 2 + [0], bytes_type(scale=0.25, code=S8), "must be above 0.25"),
        ("REVERSE", [MATRIX, [-1]], F32, "negative"),
        ("REVERSE", [OperandType(F32, [1] * 9), [0]], F32, "rank 1 to 8"),
        ("TRANSPOSE", [MATRIX, [-1, 0]], F32, "negative"),
        ("TRANSPOSE", [IMAGE, None], F32, "only a matrix"),
        ("CONCATENATION", [MATRIX, MATRIX, -1], F32, "negative"),
        ("BATCH_MATMUL", [IMAGE, floats(1, 2), False, False], F32, "must have rank 4"),
        ("BATCH_MATMUL", [OperandType(F32, [1] * 5)] * 2 + [False, False], F32, "rank 2 to 4"),
        ("MEAN", [MATRIX, [[0]], 0], F32, "must have rank 1"),
        ("EMBEDDING_LOOKUP", [[0], OperandType(F32, [3])], F32, "rank 2 or more"),
        ("CONV_2D", [IMAGE, FILTER, BIAS, 2, 0, 0, 0, 1, 1, 0], F32, "less than the filter's span, 2"),
        ("DEPTHWISE_CONV_2D", [IMAGE, FILTER, BIAS, 0, 0, 0, 3, 1, 1, 1, 0, False, 2, 2], F32, "span, 3"),
        ("GROUPED_CONV_2D", [IMAGE, FILTER, BIAS, 0, 2, 0, 0, 1, 1, 1, 0, False], F32, "span, 2"),
        ("MAX_POOL_2D", [IMAGE, 0, 0, 2, 0, 1, 1, 2, 2, 0], F32, "span, 2"),
        ("CONV_2D", [IMAGE, FILTER, [BIAS], 1, 1, 1, 0], F32, "must have rank 1"),
        ("TRANSPOSE_CONV_2D", [IMAGE, FILTER, BIAS, 3, 2, 0, 0, 1, 1, 0, False], F32, "leaves nothing"),
        (
            "FULLY_CONNECTED",
            [bytes_type(1, 2), bytes_type(1, 2), OperandType(I32, [1], 0.2501), 0],
            bytes_type(1, 1, scale=100),
            "must have the scale 0.25",
        ),
        (
            "ROI_POOLING",
            [bytes_type(1, 4, 4, 1), bytes_type(1, 4, scale=0.25, code=U16), [0], 1, 1, 1.0, 1.0, False],
            bytes_type(),
            "must have the scale 0.125",
        ),
        ("ADD", [bytes_type(256, 1, 256, 1), bytes_type(1, 256, 1, 256), 0], bytes_type(), "smaller than 4 GiB"),
    ],
)
def test_refused_when_run(device, name, inputs, output, message):
    model, arrays = one_operation(name, inputs, output)
    execution = nnapi.Execution(compiled(model, device))
    for index, array in enumerate(arrays):
        execution.set_input(index, array)
    execution.set_output(0, bytearray(1))
    with fails("OP_FAILED", f"{name} .*{message}"):
        execution.compute()


@pytest.mark.parametrize(
    ("name", "inputs", "shape"),
    [
        ("STRIDED_SLICE", [MATRIX, [-1, 0], [0, 3], [1, 1], 0, 1, 1], (3,)),
        ("STRIDED_SLICE", [MATRIX, [0, 1], [2, 3], [1, 2], 0, 0, 2], (2,)),
        ("STRIDED_SLICE", [MATRIX, OperandType(I32, [2]), [2, 3], [1, 1], 0, 0, 1], (2,)),
        ("RESHAPE", [MATRIX, [[3], [2]]], (3, 2)),
        ("TILE", [MATRIX, [[2, 1]]], (4, 3)),
        ("REDUCE_SUM", [MATRIX, [[0]], False], (3,)),
        ("CONV_2D", [IMAGE, FILTER, BIAS, 2, 2, 0, 0, 1, 1, 0, False, 2, 1], (1, 3, 6, 1)),
    ],
)
def test_accepted(device, name, inputs, shape):
    model, arrays = one_operation(name, inputs, F32)
    assert compiled(model, device).run(*arrays)[0].shape == shape


def test_a_rank_that_is_left_open_is_limited_when_it_is_known():
    with fails("OP_FAILED", "must have rank 1 to 4"):
        compiled(doubler()).run(floats(1, 1, 1, 1, 1))


def test_softmax_has_its_one_scale_in_a_temporary_too():
    net = Net()
    shares = net.op("SOFTMAX", [net.input(U8, 1, 2, scale=1.0), 1.0], bytes_type())
    with fails("OP_FAILED", "must have the scale 0.0039"):
        compiled(net.finish(net.op("DEQUANTIZE", [shares], F32))).run([[1, 2]])


@pytest.mark.parametrize("ends", [([], [1]), ([0], []), ([], [])])
def test_a_model_needs_an_input_and_an_output(ends):
    net = Net()
    net.op("ABS", [net.input(F32, 1)], F32)
    with fails("BAD_DATA", "at least one input and one output"):
        net.model.identify_inputs_and_outputs(*ends)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda net: net.operand(F32), "no operation writes it"),
        (lambda net: net.constant([1], I32, -1.0), "cannot have the scale -1"),
        (lambda net: net.constant([1], I32, 1.0, 1), "the zero point 1"),
        (lambda net: net.model.identify_inputs_and_outputs([net.operand(F32)], [net.operand(F32)]), "only once"),
    ],
)
def test_refused_at_the_finish(spoil, message):
    net = Net()
    y = net.op("ABS", [net.input(F32, 1)], F32)
    spoil(net)
    with fails("BAD_DATA", message):
        net.finish(y)


def test_a_role_needs_a_finished_compilation():
    with fails("BAD_DATA", "must be finished"):
        nnapi.MemoryDesc().add_input_role(nnapi.Compilation(doubler(2)), 0)


def test_a_computation_that_cannot_begin_uses_the_execution_up():
    execution = nnapi.Execution(compiled(doubler(2)))
    with fails("BAD_DATA", "has not been set"):
        execution.compute()
    with fails("BAD_STATE", "failed"):
        execution.set_input(0, floats(2))


def test_memory_from_a_descriptor_as_an_input():
    compilation, desc = compiled(doubler(0)), nnapi.MemoryDesc()
    desc.add_input_role(compilation, 0)
    desc.set_dimensions((2,))
    desc.finish()
    memory, execution = nnapi.Memory.from_desc(desc), nnapi.Execution(compilation)
    with fails("BAD_DATA", "full shape"):
        execution.set_input_from_memory(0, memory)
    execution.set_input_from_memory(0, memory, type=OperandType(F32, [2]))
    execution.set_output(0, floats(2))
    with fails("OP_FAILED", "nothing has been written"):
        execution.start_compute()


def test_pointers_and_their_counts(nn):
    some, type = ffi.new("uint32_t[]", [0]), operand_type(F32, [2])
    with ExitStack() as cleanup:
        model = nn.make(cleanup, "Model_create")
        for code in (F32, OperandCode.INT32):
            assert nn.Model_addOperand(model, ffi.new(ffi.typeof(type), [code, 0, some])) == ResultCode.BAD_DATA
        nn.ok.Model_addOperand(model, type)
        nn.ok.Model_addOperand(model, operand_type(F32))
        for empty, code in ((NULL, ResultCode.UNEXPECTED_NULL), (some, ResultCode.BAD_DATA)):
            for lists in ((0, empty, *counted([1])), (*counted([0]), 0, empty)):
                assert nn.Model_addOperation(model, OperationCode.ABS, *lists) == code
                assert nn.Model_identifyInputsAndOutputs(model, *lists) == code
        nn.ok.Model_addOperation(model, OperationCode.ABS, *counted([0]), *counted([1]))
        nn.ok.Model_identifyInputsAndOutputs(model, *counted([0]), *counted([1]))
        nn.ok.Model_finish(model)
        compilation = nn.make(cleanup, "Compilation_create", model)
        nn.ok.Compilation_finish(compilation)
        execution = nn.make(cleanup, "Execution_create", compilation)
        assert nn.Execution_setOutput(execution, 0, NULL, some, 0) == ResultCode.BAD_DATA
