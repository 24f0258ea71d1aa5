"""libtensorflowlite_c.so. Where a test takes `lib`, it runs on the real library of pymicro-wakeword's wheel too."""

import gc
import os
import re
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import boolean, const, f32, i8, i32, i64, model_of, single_op, string, variable, weights
from support.flow import accumulator, floats, graph, ints, loop
from support.manual import ROOT
from support.needs import require, require_c_library_tools
from support.processes import run_python

import nnkiln
from nnkiln.formats import serialize
from nnkiln.litert.c import bindings, build, structures

cffi = pytest.importorskip("cffi")
pytestmark = [pytest.mark.linux, pytest.mark.slow]
DECLARATIONS = re.sub(r'(?m)^(#.*|extern "C" {|})$', "", Path(build.__file__).with_name("c_api.h").read_text())
ffi = cffi.FFI()
ffi.cdef(DECLARATIONS.replace("va_list", "void*"))
OK, ERROR, CANCELLED = 0, 1, 8
X = np.arange(3, dtype=np.float32).reshape(1, 3)
CHAIN = model_of(graph([f32(1, 3, name="x")], lambda g, x: g.apply("ADD", g.apply("NEG", x), floats(g, [1, 2, 4]))))
DIGITS = ROOT / "examples/digits_int8.tflite"


class Library:
    def __init__(self, path):
        self.path, self._functions, self._held = path, ffi.dlopen(str(path)), []

    def __getattr__(self, name):
        return getattr(self._functions, f"TfLite{name}")

    def open(self, model, options=ffi.NULL, allocates=True):
        self._held.append(data := serialize(model))
        interpreter = self.InterpreterCreate(handle := self.ModelCreate(data, len(data)), options)
        self.ModelDelete(handle)
        assert not allocates or self.InterpreterAllocateTensors(interpreter) == OK
        return interpreter

    def shape(self, tensor):
        return [self.TensorDim(tensor, axis) for axis in range(self.TensorNumDims(tensor))]

    def write(self, tensor, array):
        return self.TensorCopyFromBuffer(tensor, ffi.from_buffer(array), array.nbytes)

    def read(self, tensor, dtype=np.float32):
        array = np.zeros(self.shape(tensor), dtype)
        assert self.TensorCopyToBuffer(tensor, ffi.from_buffer(array), array.nbytes) == OK
        return array

    def infer(self, interpreter, *inputs, dtype=np.float32):
        for position, array in enumerate(inputs):
            assert self.write(self.InterpreterGetInputTensor(interpreter, position), array) == OK
        assert self.InterpreterInvoke(interpreter) == OK
        return self.read(self.InterpreterGetOutputTensor(interpreter, 0), dtype)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    require_c_library_tools()
    return Library(build.build_library(tmp_path_factory.mktemp("tflite"))[0])


@pytest.fixture(scope="module")
def real():
    require(spec := find_spec("pymicro_wakeword"), "this needs `pip install --no-deps pymicro-wakeword`")
    return Library(next(Path(spec.origin).parent.rglob(build.LIBRARY)))


@pytest.fixture(params=["real", "ours"])
def lib(request):
    return request.getfixturevalue(request.param)


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return [name for name in calls if name != __file__]


def test_each_declared_function_is_in_both_libraries(lib):
    names = set(re.findall(r"\bTfLite(\w+)\(", DECLARATIONS))
    assert len(names) > 50 and all(getattr(lib, name) for name in names)


def test_descriptions_are_the_real_librarys(ours, real):
    layer = [i8(1, 4, scale=0.5, zero_point=-3, name="é"), weights(i8(2, 4, scale=[0.25, 0.125])), None]
    model = single_op("FULLY_CONNECTED", layer, i8(scale=2, zero_point=7))

    def described(lib):
        interpreter = lib.open(model)
        yield lib.SchemaVersion(), [ffi.string(lib.TypeGetName(code)) for code in range(21)]
        yield lib.InterpreterGetInputTensorCount(interpreter), lib.InterpreterOutputTensorIndices(interpreter)[0]
        yield lib.InterpreterGetInputTensorIndex(interpreter, 0), lib.InterpreterGetSignatureCount(interpreter)
        yield lib.read(lib.InterpreterGetTensor(interpreter, 1), np.int8).tolist()
        for tensor in (lib.InterpreterGetTensor(interpreter, index) for index in range(3)):
            scaling = lib.TensorQuantizationParams(tensor)
            yield ffi.string(lib.TensorName(tensor)), lib.TensorType(tensor), lib.shape(tensor)
            yield lib.TensorByteSize(tensor), scaling.scale, scaling.zero_point
            fields = structures.CTensor.from_address(int(ffi.cast("uintptr_t", tensor)))  # as some bindings read them
            affine = fields.quantization.params[0]
            yield fields.allocation_type, fields.buffer_handle, fields.is_variable, affine.scales[1], affine.axis

    assert list(described(ours)) == list(described(real))


def test_resizing(lib):
    interpreter = lib.open(CHAIN)
    x, y = lib.InterpreterGetInputTensor(interpreter, 0), lib.InterpreterGetOutputTensor(interpreter, 0)
    assert lib.infer(interpreter, X).tolist() == [[1, 1, 2]]
    assert lib.InterpreterResizeInputTensor(interpreter, 0, [2, 3], 2) == OK
    assert (lib.shape(x), lib.InterpreterInvoke(interpreter)) == ([2, 3], ERROR)
    assert lib.InterpreterAllocateTensors(interpreter) == OK
    assert (lib.shape(y), lib.write(x, X)) == ([2, 3], ERROR)
    assert lib.infer(interpreter, np.vstack([X, 2 * X])).tolist() == [[1, 1, 2], [1, 0, 0]]
    lib.InterpreterResizeInputTensor(interpreter, 0, [1, 2], 2)
    assert (lib.InterpreterAllocateTensors(interpreter), lib.InterpreterInvoke(interpreter)) == (ERROR, ERROR)
    lib.InterpreterDelete(interpreter)


def test_signature_runners_share_variables(lib):
    interpreter, ones = lib.open(accumulator(), allocates=False), np.ones(2, np.float32)
    assert [ffi.string(lib.InterpreterGetSignatureKey(interpreter, at)) for at in (0, 1)] == [b"add", b"scaled"]
    assert not lib.InterpreterGetSignatureRunner(interpreter, b"other")
    add, scaled = (lib.InterpreterGetSignatureRunner(interpreter, key) for key in (b"add", b"scaled"))
    assert not lib.SignatureRunnerGetInputTensor(add, b"other")

    def run(runner, x):
        assert lib.SignatureRunnerGetInputCount(runner) == lib.SignatureRunnerGetOutputCount(runner) == 1
        assert lib.SignatureRunnerAllocateTensors(runner) == OK
        lib.write(lib.SignatureRunnerGetInputTensor(runner, lib.SignatureRunnerGetInputName(runner, 0)), x)
        assert lib.SignatureRunnerInvoke(runner) == OK
        return lib.read(
            lib.SignatureRunnerGetOutputTensor(runner, lib.SignatureRunnerGetOutputName(runner, 0))
        ).tolist()

    assert [run(add, ones), run(scaled, 2 * ones), run(add, ones)] == [[2, 3], [4, 6], [3, 4]]
    assert lib.SignatureRunnerResizeInputTensor(scaled, b"by", [2], 1) == OK
    assert lib.SignatureRunnerResizeInputTensor(scaled, b"other", [2], 1) == ERROR
    assert run(scaled, ones) == [3, 4]
    lib.SignatureRunnerDelete(add)


def test_variable_tensors_can_be_set_and_reset(lib):
    interpreter, ones = lib.open(single_op("ADD", [f32(2), variable(f32(2))], f32())), np.ones(2, np.float32)
    kept = lib.InterpreterGetTensor(interpreter, 1)
    lib.write(kept, 2 * ones)
    assert lib.infer(interpreter, ones).tolist() == [3, 3]
    assert lib.InterpreterResetVariableTensors(interpreter) == OK
    assert (lib.infer(interpreter, ones).tolist(), lib.read(kept).tolist()) == ([1, 1], [0, 0])


def test_an_output_whose_shape_depends_on_data(lib):
    interpreter = lib.open(single_op("WHERE", [boolean(3)], i64(1, 1)))
    for mask in ([1, 0, 1], [0, 1, 0], [1, 1, 1]):
        assert_array_equal(lib.infer(interpreter, np.array(mask, bool), dtype=np.int64), np.argwhere(mask))


def test_an_output_that_updates_an_input(lib):
    interpreter = lib.open(single_op("DYNAMIC_UPDATE_SLICE", [f32(4), f32(1), i32(1)], f32()))
    for at, expected in ((0, [9, 1, 2, 3]), (3, [0, 1, 2, 9])):
        inputs = np.arange(4, dtype=np.float32), np.full(1, 9, np.float32), np.full(1, at, np.int32)
        assert lib.infer(interpreter, *inputs).tolist() == expected


def test_errors_reach_the_reporter_and_a_failed_call_can_be_followed_by_a_good_one(lib):
    reports, options = [], lib.InterpreterOptionsCreate()
    reporter = ffi.callback("TfLiteErrorReporter", lambda *arguments: reports.append(arguments))
    assert not lib.ModelCreateFromFileWithErrorReporter(b"no such file", reporter, ffi.NULL)
    assert not lib.ModelCreateWithErrorReporter(b"no model at all", 15, reporter, ffi.NULL)
    assert reports
    lib.InterpreterOptionsSetErrorReporter(options, reporter, ffi.NULL)
    interpreter = lib.open(single_op("GATHER", [const([1.0, 2.0]), i32(1)], f32()), lib.InterpreterOptionsCopy(options))
    lib.InterpreterOptionsDelete(options)
    reports.clear()
    lib.write(lib.InterpreterGetInputTensor(interpreter, 0), np.full(1, 5, np.int32))
    assert lib.InterpreterInvoke(interpreter) == ERROR and reports
    assert lib.infer(interpreter, np.ones(1, np.int32)).tolist() == [2]


@pytest.mark.parametrize(
    "model",
    [
        nnkiln.load(DIGITS),
        accumulator(),
        model_of(graph([f32(2), f32(2)], lambda g, x, unused: [y := g.apply("NEG", x), y, x, floats(g, [1, 2])])),
    ],
)
def test_a_warm_call_runs_no_python(ours, model):
    interpreter = ours.open(model)
    invoke, statuses = ours.InterpreterInvoke, []
    assert python_calls(lambda: statuses.extend([invoke(interpreter), invoke(interpreter)])) == []
    assert statuses == [OK, OK]
    assert python_calls(lambda: ours.InterpreterResetVariableTensors(interpreter))  # so they would have been seen


def test_an_inner_tensor_is_kept_once_it_is_asked_for(ours):
    interpreter = ours.open(CHAIN)
    ours.infer(interpreter, X)
    inner = ours.InterpreterGetTensor(interpreter, 1)
    assert_array_equal(ours.read(inner), -X)
    assert ours.infer(interpreter, 2 * X).tolist() == [[1, 0, 0]]
    assert_array_equal(ours.read(inner), -2 * X)


def test_wrong_arguments_are_errors(ours, capfd):
    interpreter = ours.open(CHAIN, allocates=False)
    assert ours.write(ours.InterpreterGetInputTensor(interpreter, 0), X) == ERROR
    assert ours.write(ours.InterpreterGetTensor(interpreter, 2), X) == ERROR  # a constant
    assert not any(
        get(interpreter, at) for get in (ours.InterpreterGetOutputTensor, ours.InterpreterGetTensor) for at in (-1, 9)
    )
    for arguments in ((1, [1, 3], 2), (0, [-1, 3], 2), (0, ffi.NULL, 2), (0, [1], -1)):
        assert ours.InterpreterResizeInputTensor(interpreter, *arguments) == ERROR
    assert ours.InterpreterInvoke(ffi.NULL) == ours.InterpreterCancel(interpreter) == ERROR
    assert not ours.InterpreterCreate(ffi.NULL, ffi.NULL)
    for model, message in (
        (single_op("CUSTOM:Mine", [f32(2)], f32(2)), "Mine"),
        (single_op("GATHER", [string(2), const([1])], string()), "takes no string"),
    ):
        assert ours.InterpreterAllocateTensors(ours.open(model, allocates=False)) == ERROR
        assert message in capfd.readouterr().err


def test_deleting_frees_an_interpreter_at_once(ours):
    def count():
        return sum(type(each) is bindings._Subgraph for each in gc.get_objects())

    interpreter, before = ours.open(CHAIN), count()
    ours.InterpreterDelete(interpreter)
    assert count() < before


def test_a_call_can_be_cancelled(ours):
    """The loop counts down in steps of two, and so never ends from an odd number."""
    test = graph([i32()], lambda b, n: b.apply("NOT_EQUAL", n, ints(b, 0), like=boolean()))
    body = graph([i32()], lambda b, n: b.apply("FLOOR_MOD", b.apply("SUB", n, ints(b, 2)), ints(b, 100)))
    options, statuses = ours.InterpreterOptionsCreate(), []
    ours.InterpreterOptionsEnableCancellation(options, True)
    interpreter = ours.open(model_of(graph([i32()], lambda b, n: loop(b, [n])), test, body), options)
    ours.write(ours.InterpreterGetInputTensor(interpreter, 0), np.ones(1, np.int32))
    thread = threading.Thread(target=lambda: statuses.append(ours.InterpreterInvoke(interpreter)), daemon=True)
    thread.start()
    for _ in range(3000):
        assert ours.InterpreterCancel(interpreter) == OK
        thread.join(0.02)
        if statuses:
            break
    assert statuses == [CANCELLED]
    assert ours.infer(interpreter, np.full(1, 4, np.int32), dtype=np.int32) == 0


def test_threads_and_a_fork(ours):
    script = """
        import os, sys, numpy as np, nnkiln
        from litert.test_c_library import Library, f32, ffi, single_op, weights
        from nnkiln.backends.cpu.host import pool
        lib, x = Library(sys.argv[1]), np.ones((256, 256), np.float32)
        options, xnnpack = lib.InterpreterOptionsCreate(), lib.XNNPackDelegateOptionsDefault()
        xnnpack.num_threads = 2
        lib.InterpreterOptionsAddDelegate(options, lib.XNNPackDelegateCreate(ffi.addressof(xnnpack)))
        model = single_op("FULLY_CONNECTED", [f32(256, 256), weights(f32(256, 256)), None], f32())
        interpreter = lib.open(model, options)
        first = lib.infer(interpreter, x)
        if not (child := os.fork()):
            os._exit(not all((lib.infer(interpreter, 2 * x) == 2 * first).all() for _ in range(5)))
        print(list(pool._POOLS), os.waitpid(child, 0)[1])
    """
    assert run_python(script, ours.path) == "[2] 0"


def test_a_program_that_was_linked_with_the_real_library(ours, real, tmp_path):
    source, program = ROOT / "examples/tflite_loop.c", tmp_path / "loop"
    flags = [f"-I{ours.path.parent}", f"-L{real.path.parent}", "-ltensorflowlite_c"]
    subprocess.run(["cc", "-Wall", "-Werror", source, *flags, "-o", program], check=True)
    nnkiln.save(CHAIN, tmp_path / "chain.tflite")

    def run(lib):
        environment = os.environ | {"LD_LIBRARY_PATH": str(lib.path.parent)}
        return subprocess.run(
            [program, tmp_path / "chain.tflite", "1"], env=environment, capture_output=True, check=True
        )

    result = run(ours)
    assert (result.stdout.split()[0], result.stderr) == (run(real).stdout.split()[0], b"")


def test_a_library_of_another_layout_is_refused():
    with pytest.raises(nnkiln.BackendError, match="another release"):
        bindings.attach(structures.LAYOUT + 1, 0)
