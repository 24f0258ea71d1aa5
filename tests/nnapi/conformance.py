"""Runs Android's conformance cases through the C library. To run all of them, on the reference and on the CPU:

python tests/nnapi/conformance.py [--cases FOLDER] [--device NAME] [PATTERN]
"""

import argparse
import base64
import copy
import json
import lzma
import mmap
import os
import re
import sys
import tempfile
import zlib
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from nnapi.library import NULL, Failure, Library, counted, ffi, operand_type

from nnkiln.nnapi import OperandCode, OperationCode, ResultCode
from nnkiln.nnapi.c.build import build_library
from nnkiln.nnapi.operands import DTYPES
from nnkiln.runtime.placement import Fallbacks

CASES = Path(__file__).resolve().parents[3] / "shared/nnapi/cts-vectors.jsonl.xz"
CPU, REFERENCE = "nnkiln-cpu", "nnapi-reference"

_WITHOUT_DYNAMIC_OUTPUTS = {"RANK", "IF", "WHILE"}
_WITHOUT_SIGNED_TWIN = {"HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "CAST", "QUANTIZED_16BIT_LSTM"}
_WAYS = ("compute", "background", "burst", "reuse", "fence", "device memory")
_SHORT_LOOP_NS = 20_000_000


def load_cases(start=0, step=1, stop=None, path=CASES):
    return [json.loads(line) for line in _lines(path)[start:stop:step]]


@cache
def _lines(path):
    return lzma.decompress(path.read_bytes()).splitlines()


def case_parser(description):
    """With the arguments that choose cases."""

    def cases_in(folder):
        if not (path := Path(folder, CASES.name)).exists():
            raise argparse.ArgumentTypeError(f"there is no {path}")
        return path

    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth case")
    parser.add_argument(
        "--cases", type=cases_in, default=str(CASES.parent), metavar="FOLDER", help=f"with {CASES.name}"
    )
    return parser


def operations_of(case):
    return {operation["type"] for graph in (case["main"], *case["referenced"]) for operation in graph["operations"]}


def variants(case):
    """The case, and those that CTS derives from it."""
    yield case
    operations, main = operations_of(case), case["main"]
    if case["expect_failure"]:
        return
    if not operations & _WITHOUT_DYNAMIC_OUTPUTS:
        yield case | {"name": f"{case['name']} (dynamic outputs)", "dynamic": True}
    is_plain = len(main["operations"]) == 1 and not case["referenced"] and not operations & _WITHOUT_SIGNED_TWIN
    if is_plain and any(operand["type"] == "TENSOR_QUANT8_ASYMM" for operand in main["operands"]):
        twin = copy.deepcopy(case) | {"name": f"{case['name']} (signed)"}
        for operand in twin["main"]["operands"]:
            if operand["type"] == "TENSOR_QUANT8_ASYMM":
                data = base64.b64encode(_elements(operand) ^ 0x80)
                operand.update(type="TENSOR_QUANT8_ASYMM_SIGNED", zero_point=operand["zero_point"] - 128, data=data)
        yield twin


def _elements(operand, data=None):
    dtype = DTYPES[OperandCode[operand["type"]]].numpy
    return np.frombuffer(base64.b64decode(operand["data"]) if data is None else data, dtype)


class _Run:
    def __init__(self, nn: Library, case, device, cleanup: ExitStack):
        self.nn, self.case, self.device, self.cleanup = nn, case, device, cleanup
        main = case["main"]
        self.inputs, self.outputs = ([main["operands"][n] for n in main[end]] for end in ("inputs", "outputs"))
        self._models, self._kept = {}, []

    def _buffer(self, data):
        self._kept.append(ffi.from_buffer(data))
        return self._kept[-1]

    def _memory(self, data):
        """Returns the memory, and a mapping of the same bytes."""
        descriptor = os.memfd_create("nnapi")
        try:
            os.write(descriptor, data)
            protect = mmap.PROT_READ | mmap.PROT_WRITE
            memory = self.nn.make(self.cleanup, "Memory_createFromFd", len(data), protect, descriptor, 0)
            return memory, mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def build(self, graph):
        """The model, ready to be finished."""
        nn, ok, is_main = self.nn, self.nn.ok, graph is self.case["main"]
        model, pool, pooled = nn.make(self.cleanup, "Model_create"), bytearray(), []
        for index, operand in enumerate(graph["operands"]):
            is_open = is_main and self.case.get("dynamic") and index in graph["outputs"]
            dimensions = [0] * len(operand["dims"]) if is_open else operand["dims"]
            type = operand_type(OperandCode[operand["type"]], dimensions, operand["scale"], operand["zero_point"])
            ok.Model_addOperand(model, type)
            if channels := operand.get("channel_quant"):
                scales = ffi.new("float[]", channels["scales"])
                ok.Model_setOperandSymmPerChannelQuantParams(model, index, [[channels["dim"], len(scales), scales]])
            data, lifetime = base64.b64decode(operand["data"]), operand["lifetime"]
            if lifetime == "CONSTANT_COPY":
                ok.Model_setOperandValue(model, index, self._buffer(data), len(data))
            elif lifetime == "CONSTANT_REFERENCE":
                pooled.append((index, len(pool), len(data)))
                pool += data + bytes(-len(data) % 4)
            elif lifetime == "NO_VALUE":
                ok.Model_setOperandValue(model, index, NULL, 0)
            elif lifetime == "SUBGRAPH":
                ok.Model_setOperandValueFromModel(model, index, self._referenced(int.from_bytes(data, "little")))
        memory = self._memory(pool)[0] if pool else None
        for index, offset, length in pooled:
            ok.Model_setOperandValueFromMemory(model, index, memory, offset, length)
        for operation in graph["operations"]:
            lists = (*counted(operation["inputs"]), *counted(operation["outputs"]))
            ok.Model_addOperation(model, OperationCode[operation["type"]], *lists)
        ok.Model_identifyInputsAndOutputs(model, *counted(graph["inputs"]), *counted(graph["outputs"]))
        ok.Model_relaxComputationFloat32toFloat16(model, is_main and self.case["relaxed"])
        return model

    def _referenced(self, index):
        if index not in self._models:
            self._models[index] = self.build(self.case["referenced"][index])
            self.nn.ok.Model_finish(self._models[index])
        return self._models[index]

    def compute(self, model, way):
        """The shape and the bytes of each output."""
        nn, ok, cleanup = self.nn, self.nn.ok, self.cleanup
        compilation = nn.make(cleanup, "Compilation_createForDevices", model, [self.device], 1)
        ok.Compilation_finish(compilation)
        execution = nn.make(cleanup, "Execution_create", compilation)
        ok.Execution_setReusable(execution, way == "reuse")
        if self.case["expect_failure"]:
            ok.Execution_setLoopTimeout(execution, _SHORT_LOOP_NS)
        for index, operand in enumerate(self.inputs):
            data = base64.b64decode(operand["data"])
            if way == "device memory" and data:
                memory = self._device_memory(compilation, "Input", index, operand)
                ok.Memory_copy(self._memory(data)[0], memory)
                ok.Execution_setInputFromMemory(execution, index, NULL, memory, 0, 0)
            else:
                ok.Execution_setInput(execution, index, NULL, self._buffer(data) if data else NULL, len(data))
        buffers, copies = [], []
        for index, operand in enumerate(self.outputs):
            buffers.append(bytearray(b"\xa5" * max(_elements(operand).nbytes, 1)))
            if way == "device memory":
                memory = self._device_memory(compilation, "Output", index, operand)
                ok.Execution_setOutputFromMemory(execution, index, NULL, memory, 0, 0)
                shared, buffers[-1] = self._memory(buffers[-1])
                copies.append((memory, shared))
            else:
                ok.Execution_setOutput(execution, index, NULL, self._buffer(buffers[-1]), len(buffers[-1]))
        if way == "background":
            ok.Event_wait(nn.make(cleanup, "Execution_startCompute", execution, kind="Event"))
        elif way == "fence":
            ok.Event_wait(
                nn.make(cleanup, "Execution_startComputeWithDependencies", execution, NULL, 0, 0, kind="Event")
            )
        elif way == "burst":
            ok.Execution_burstCompute(execution, nn.make(cleanup, "Burst_create", compilation))
        else:
            for _ in range(1 + (way == "reuse")):
                ok.Execution_compute(execution)
        for source, destination in copies:
            ok.Memory_copy(source, destination)
        return [(nn.output_shape(execution, index), bytes(buffer)) for index, buffer in enumerate(buffers)]

    def _device_memory(self, compilation, role, index, operand):
        desc = self.nn.make(self.cleanup, "MemoryDesc_create")
        getattr(self.nn.ok, f"MemoryDesc_add{role}Role")(desc, compilation, index, 1.0)
        self.nn.ok.MemoryDesc_setDimensions(desc, *counted(operand["dims"]))
        self.nn.ok.MemoryDesc_finish(desc)
        return self.nn.make(self.cleanup, "Memory_createFromDesc", desc)


def _way_of(case, outputs):
    """Each variant of a case computes in one of the ways, chosen by its name."""
    has_shapes = not case.get("dynamic") and all(output["data"] and output["dims"] for output in outputs)
    ways = _WAYS if has_shapes else _WAYS[:4]
    return ways[zlib.crc32(case["name"].encode()) % len(ways)]


def _tolerance(case, dtype):
    """(absolute, relative)"""
    if dtype.kind != "f":
        return 0 if dtype.kind == "b" else 3 if dtype.itemsize == 1 and "mobilenet" in case["name"] else 1, 0
    graphs = (case["main"], *case["referenced"])
    has_halves = any(operand["type"] == "TENSOR_FLOAT16" for graph in graphs for operand in graph["operands"])
    return (5 * 2.0**-10,) * 2 if has_halves or case["relaxed"] else (1e-5, 5 * 2.0**-23)


def _check_draws(case, logits, shape, drawn):
    weights = np.exp(_elements(logits).astype(np.float64))
    shares = np.bincount(drawn, minlength=weights.size) / shape[1]
    assert np.abs(shares - weights / weights.sum()).max() <= case["multinomial_tolerance"], "the draws are skewed"


def _check_outputs(run, results):
    for index, (operand, (shape, data)) in enumerate(zip(run.outputs, results, strict=True)):
        if operand.get("ignored") and not run.case["multinomial_tolerance"]:
            continue
        assert shape == operand["dims"], f"output {index} has the shape {shape}, not {operand['dims']}"
        expected = _elements(operand)
        actual = _elements(operand, data[: expected.nbytes])
        if run.case["multinomial_tolerance"]:
            _check_draws(run.case, run.inputs[0], shape, actual)
            continue
        absolute, relative = _tolerance(run.case, expected.dtype)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        wrong = np.flatnonzero(~(np.abs(actual - expected) <= absolute + relative * np.abs(expected)))
        assert not wrong.size, f"output {index} at {wrong[:4]} is {actual[wrong[:4]]}, not {expected[wrong[:4]]}"


def _may_fall_back(case):
    """A loop whose state is not declared may change its shapes."""
    states = (graph["operands"][n] for graph in case["referenced"] for n in graph["inputs"])
    return {"WHILE"} if any(not operand["dims"] or 0 in operand["dims"] for operand in states) else set()


def check_case(nn, case, device, partly_on_the_cpu=None):
    """Given that set, a case may leave operations to the CPU back end, and its name is then added."""
    fallen = set()

    def note(fallbacks, reasons, instead=None):
        if reasons and instead == "cpu" and partly_on_the_cpu is not None:
            partly_on_the_cpu.add(case["name"])
            return
        fallen.update(fallbacks._model.subgraphs[subgraph].operators[index].name for subgraph, index in reasons)

    with ExitStack() as cleanup, mock.patch.object(Fallbacks, "add", note):
        run = _Run(nn, case, device, cleanup)
        try:
            model = run.build(case["main"])
        except Failure:
            if case["expect_failure"]:
                return
            raise
        nn.ok.Model_finish(model)
        try:
            results = run.compute(model, _way_of(case, run.outputs))
        except Failure as failure:
            if not case["expect_failure"]:
                raise
            assert "WHILE" not in operations_of(case) or failure.code == ResultCode.MISSED_DEADLINE_TRANSIENT, failure
            return
        assert not case["expect_failure"], "nothing failed"
        _check_outputs(run, results)
        assert fallen <= _may_fall_back(case), f"{sorted(fallen)} fell back"


def failures(nn, cases, device_name, partly_on_the_cpu=None):
    """A line for each of `cases` that does not pass."""
    device = nn.devices()[device_name]
    for case in cases:
        try:
            check_case(nn, case, device, partly_on_the_cpu)
        except (AssertionError, Failure) as error:
            yield f"{case['name']} on {device_name}: {error}"


def main():
    parser = case_parser(__doc__)
    parser.add_argument("--device", choices=[REFERENCE, CPU, "nnkiln-opencl"])
    options = parser.parse_args()
    os.environ.setdefault("NNKILN_CACHE_MB", "0")  # thousands of small programs would push out the user's own
    cases = [case for case in load_cases(path=options.cases) if re.search(options.pattern, case["name"])][
        :: options.every
    ]
    runs, status = [variant for case in cases for variant in variants(case)], 0
    with tempfile.TemporaryDirectory() as folder:
        nn = Library(build_library(Path(folder))[0])
        for device in [options.device] if options.device else [REFERENCE, CPU]:
            failed, partly_on_the_cpu = 0, set()
            for line in failures(nn, runs, device, partly_on_the_cpu):
                print(line, flush=True)
                failed = status = failed + 1
            print(f"{device}: {len(runs) - failed} of {len(runs)} passed ({len(cases)} cases and their variants)")
            if partly_on_the_cpu:
                print(f"{len(partly_on_the_cpu)} of the cases left operations to the CPU back end")
    sys.exit(bool(status))


if __name__ == "__main__":
    main()
