"""Runs a model in TensorFlow Lite with its NNAPI delegate, and prints the operators that the interpreter invoked.

python delegate_client.py LIBRARY MODEL INPUT OUTPUT
"""

import ctypes
import json
import sys
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path

library, model_path, input_path, output_path = sys.argv[1:]
tflite, invoked = ctypes.CDLL(library), []


def call(name, *arguments):
    function = getattr(tflite, f"TfLite{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def succeed(name, *arguments):
    assert getattr(tflite, f"TfLite{name}")(*arguments) == 0, name


# A telemetry profiler is a pointer to its data and six callbacks. The fourth is told of each operator that starts.
ignore = CFUNCTYPE(None)(lambda: None)
record = CFUNCTYPE(c_uint32, c_void_p, c_char_p)(lambda _, name: invoked.append(name.decode()) or 0)
profiler = (c_void_p * 7)(None, *(ctypes.cast(f, c_void_p) for f in (ignore, ignore, ignore, record, ignore, ignore)))

options = call("InterpreterOptionsCreate")
call("InterpreterOptionsSetUseNNAPI", options, True)
call("InterpreterOptionsSetTelemetryProfiler", options, profiler)
interpreter = call("InterpreterCreate", call("ModelCreateFromFile", model_path.encode()), options)
assert interpreter
succeed("InterpreterAllocateTensors", interpreter)
data = Path(input_path).read_bytes()
succeed("TensorCopyFromBuffer", call("InterpreterGetInputTensor", interpreter, 0), data, c_size_t(len(data)))
succeed("InterpreterInvoke", interpreter)
output = call("InterpreterGetOutputTensor", interpreter, 0)
Path(output_path).write_bytes(ctypes.string_at(call("TensorData", output), call("TensorByteSize", output).value))
call("InterpreterDelete", interpreter)
print(json.dumps(invoked))
