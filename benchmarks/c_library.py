"""Times MobileNetV2 through libneuralnetworks.so against `net.run`, taking turns.

    pip install -e ".[nnapi]"
    python benchmarks/c_library.py MODEL

The model's operators are handed to the library one by one, as a client would. Each timed call creates an execution,
sets its buffers, computes and frees it; a reusable execution is timed too.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cffi
import numpy as np

import nnkiln
from nnkiln.graph import Array, DType, Operator, Subgraph, Tensor
from nnkiln.nnapi import FuseCode, OperandCode, OperationCode, PaddingCode, ResultCode
from nnkiln.nnapi.c.build import build_library
from nnkiln.nnapi.c.header import declarations
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.samples import sample_inputs
from nnkiln.tools.bench.timing import interleave

ffi = cffi.FFI()
ffi.cdef(declarations())

_CODES = {
    DType.FLOAT32: OperandCode.TENSOR_FLOAT32,
    DType.INT32: OperandCode.TENSOR_INT32,
    DType.UINT8: OperandCode.TENSOR_QUANT8_ASYMM,
    DType.INT8: OperandCode.TENSOR_QUANT8_ASYMM_SIGNED,
}
_WINDOW = ("padding", "stride_w", "stride_h")
_ACTIVATION = "fused_activation_function"
# The options of each operator that NNAPI takes as further inputs.
_SCALARS = {
    "CONV_2D": (*_WINDOW, _ACTIVATION),
    "DEPTHWISE_CONV_2D": (*_WINDOW, "depth_multiplier", _ACTIVATION),
    "AVERAGE_POOL_2D": (*_WINDOW, "filter_width", "filter_height", _ACTIVATION),
    "FULLY_CONNECTED": (_ACTIVATION,),
    "ADD": (_ACTIVATION,),
    "MEAN": ("keep_dims",),
    "SOFTMAX": ("beta",),
    **dict.fromkeys(("PAD", "RESHAPE", "TRANSPOSE", "QUANTIZE", "DEQUANTIZE"), ()),
}
_NAMED = {code.name.partition("_")[2]: int(code) for code in (*FuseCode, *PaddingCode)}


class Client:
    def __init__(self, library: Path, subgraph: Subgraph) -> None:
        self._library = ffi.dlopen(str(library))
        self._model, self._operands = self._make("Model"), 0
        for tensor in subgraph.tensors:
            self._add_tensor(tensor)
        for operator in subgraph.operators:
            self._add_operation(operator, subgraph.tensors[operator.inputs[0]])
        ends = len(subgraph.inputs), subgraph.inputs, len(subgraph.outputs), subgraph.outputs
        self._call("Model_identifyInputsAndOutputs", self._model, *ends)
        self._call("Model_finish", self._model)
        self._compilation = self._make("Compilation", self._model)
        self._call("Compilation_finish", self._compilation)

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, f"ANeuralNetworks{name}")(*arguments):
            sys.exit(f"{name} returned {ResultCode(code).name}; set NNKILN_LOG=1 for why")

    def _make(self, kind: str, *arguments: Any) -> Any:
        result = ffi.new(f"ANeuralNetworks{kind}**")
        self._call(f"{kind}_create", *arguments, result)
        return result[0]

    def _add(
        self, code: int, value: Array | None, shape: tuple[int, ...] = (), pair: tuple[float, int] = (0, 0)
    ) -> int:
        dimensions, index = ffi.new("uint32_t[]", shape), self._operands
        self._call("Model_addOperand", self._model, [[code, len(shape), dimensions, *pair]])
        if value is not None:
            self._call("Model_setOperandValue", self._model, index, ffi.from_buffer(value), value.nbytes)
        self._operands += 1
        return index

    def _add_tensor(self, tensor: Tensor) -> None:
        channels = tensor.quantization
        if channels is None or not channels.per_channel:
            self._add(_CODES[tensor.dtype], tensor.value, tensor.shape, (tensor.scale, tensor.zero_point))
        elif tensor.dtype is DType.INT32:
            self._add(OperandCode.TENSOR_INT32, tensor.value, tensor.shape)
        else:
            index = self._add(OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL, tensor.value, tensor.shape)
            scales = ffi.from_buffer("float[]", channels.scales)
            parameters = [[channels.axis, len(scales), scales]]
            self._call("Model_setOperandSymmPerChannelQuantParams", self._model, index, parameters)

    def _add_operation(self, operator: Operator, source: Tensor) -> None:
        if operator.name not in _SCALARS:
            sys.exit(f"this script does not know how to hand over {operator.name}")
        inputs = list(operator.inputs)
        if operator.name == "QUANTIZE" and source.quantization:  # NNAPI quantises only floats
            real = [self._add(OperandCode.TENSOR_FLOAT32, None, source.shape)]
            self._call("Model_addOperation", self._model, OperationCode.DEQUANTIZE, 1, inputs, 1, real)
            inputs = real
        for option in (operator.options[key] for key in _SCALARS[operator.name]):
            if isinstance(option, float):
                inputs.append(self._add(OperandCode.FLOAT32, np.array([option], np.float32)))
            else:
                inputs.append(self._add(OperandCode.INT32, np.array([_NAMED.get(option, option)], np.int32)))
        self._call(
            "Model_addOperation", self._model, OperationCode[operator.name], len(inputs), inputs, 1, operator.outputs
        )

    def _execution(self, x: Array, y: Array) -> Any:
        execution = self._make("Execution", self._compilation)
        self._call("Execution_setInput", execution, 0, ffi.NULL, ffi.from_buffer(x), x.nbytes)
        self._call("Execution_setOutput", execution, 0, ffi.NULL, ffi.from_buffer(y), y.nbytes)
        return execution

    def run(self, x: Array, y: Array) -> None:
        execution = self._execution(x, y)
        self._call("Execution_compute", execution)
        self._call("Execution_free", execution)

    def reusable(self, x: Array, y: Array) -> Callable[[], None]:
        execution = self._execution(x, y)
        self._call("Execution_setReusable", execution, True)
        return lambda: self._call("Execution_compute", execution)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a model through the C library against net.run.")
    parser.add_argument("model", type=Path, help="such as mobilenet_v2_224_uint8.tflite of docs/models.md")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3.0, help="about how long to time each way")
    arguments = parser.parse_args()
    os.environ["NNKILN_NNAPI_THREADS"] = str(arguments.threads)
    model = nnkiln.load(arguments.model)
    subgraph, network = model.subgraphs[0], nnkiln.compile(model, threads=arguments.threads)
    (x,) = sample_inputs([subgraph.tensors[number] for number in subgraph.inputs])
    (expected,) = network.run(x)
    with tempfile.TemporaryDirectory() as folder:
        client, y = Client(build_library(Path(folder))[0], subgraph), np.zeros_like(expected)
    client.run(x, y)
    if not np.allclose(y, expected, rtol=0, atol=1e-4 * np.abs(expected).max()):
        sys.exit("the C library's result differs from that of net.run")
    ways = {
        "net.run": lambda: network.run(x),
        "C library": lambda: client.run(x, y),
        "C library, reused": client.reusable(x, y),
    }
    timings = interleave(ways, arguments.seconds)
    print(
        f"{arguments.model.stem} on {cpu_name()}, {arguments.threads} thread(s)\n\n| | ms | × net.run |\n|---|--:|--:|"
    )
    for name, timing in timings.items():
        print(f"| {name} | {timing.seconds.median * 1e3:.3f} | {timings['net.run'].speedup_over(timing).median:.3f} |")


if __name__ == "__main__":
    main()
