"""A network from the disk cache is the network that compiling would give."""

import platform
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, boolean, const, f32, i32, i64, model_of, random_inputs, single_op, variable
from support.flow import accumulator, counted_loop, floats, graph
from support.guard import guarded
from support.layers import conv, window
from support.processes import run_python

import nnkiln
from nnkiln.backends.cpu import backend as cpu
from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host import processor as host
from nnkiln.formats import serialize
from nnkiln.graph import Quantization
from nnkiln.litert import Interpreter
from nnkiln.ops import registry
from nnkiln.runtime.custom import PYTHON_OPERATORS
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings
from nnkiln.transform.specialize import Walk

pytestmark = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
X = np.array([1, -2, 3], np.float32)


def layer(options=None, **fields):
    return conv("int8 per channel", (1, 5, 5, 3), (4, 3, 3, 3), options, **fields)


def two_regions():
    def build(b, x):
        found = b.apply("WHERE", b.apply("GREATER", x, floats(b, 0), like=boolean()), like=i64())
        return b.apply("CAST", found, like=f32())

    return model_of(graph([f32(6)], build))


def with_a_fallback():
    def build(b, x):
        ids = b.apply("CAST", b.apply("GREATER", x, floats(b, -99), like=boolean()), like=i32())
        return b.apply("NEG", b.apply("SEGMENT_SUM", x, ids))

    return model_of(graph([f32(300)], build))


MODELS = {
    "a fallback": with_a_fallback,
    "one region": layer,
    "two regions": two_regions,
    "a loop": lambda: counted_loop([f32(3)], lambda b, i, x: [b.apply("ADD", x, x)], count=3),
    "resource variables": accumulator,
    "a variable tensor": lambda: single_op(
        "RNN",
        [f32(1, 2), const(np.eye(2, dtype="f")), const(np.eye(2, dtype="f")), const([1.0, 2]), variable(f32(1, 2))],
        f32(),
    ),
    "a constant output": lambda: model_of(
        graph([f32(3)], lambda b, x: [b.apply("NEG", x), b.apply("NEG", floats(b, 2))])
    ),
    "an input as output": lambda: model_of(graph([f32(3)], lambda b, x: [b.apply("NEG", x), x])),
}


def behaviour(model, backend="cpu", **options):
    net = nnkiln.compile(serialize(model, "tflite"), backend, **options)
    inputs = random_inputs(model, np.random.default_rng(0))
    results = [net.run(*inputs), net.run(*inputs), net.clone().run(*inputs)]
    net.reset()
    return [[y.tolist() for y in outputs] for outputs in (*results, net.run(*inputs))], net.outputs


@pytest.mark.parametrize("name", MODELS)
def test_the_second_time_nothing_is_compiled(builds, name):
    cold = behaviour(MODELS[name]())
    assert builds
    builds.clear()
    assert behaviour(MODELS[name]()) == cold == behaviour(MODELS[name](), "reference")
    assert not builds


@pytest.fixture
def modules(monkeypatch):
    """The sources of kernels that reach LLVM."""
    parsed, sources = machine.parsed, []

    def noting(source, target):
        sources.extend([source] if "@run(" not in source else [])
        return parsed(source, target)

    monkeypatch.setattr(machine, "parsed", noting)
    return sources


def test_another_thread_count_and_another_model_reuse_the_kernels(builds, modules, monkeypatch):
    monkeypatch.setattr(cpu, "allowed_cores", lambda: 2)
    first, second = (conv("float", (1, 3, 3, 3), (4, 3, 3, 3), seed=seed) for seed in range(2))
    alone = behaviour(first, threads=1)
    assert modules
    modules.clear()
    assert behaviour(first, threads=2) == alone
    np.testing.assert_allclose(behaviour(second)[0], behaviour(second, "reference")[0], rtol=1e-4, atol=1e-6)
    assert (len(builds), modules) == (3, [])


def test_a_damaged_kernel_is_compiled_again(folder, entries, modules):
    expected = behaviour(layer())
    for path in entries():
        path.unlink()
    for path in folder.glob("*/kernels/*"):
        path.write_bytes(path.read_bytes().replace(b"\xc3", b"\xcc"))
    modules.clear()
    assert behaviour(layer()) == expected
    assert modules


def test_a_network_can_have_a_folder_of_its_own(builds, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "0")
    for _ in range(2):
        Engine(SharedCode(layer(), Settings("cpu", 1), tmp_path / "own")).prepare()
    assert (len(builds), folder.exists()) == (1, False)


def with_output_scale(model, scale):
    [subgraph] = model.subgraphs
    tensors = list(subgraph.tensors)
    tensors[subgraph.outputs[0]] = replace(tensors[subgraph.outputs[0]], quantization=Quantization.of(scale))
    return model_of(replace(subgraph, tensors=tuple(tensors)))


def test_weights_options_and_scales_are_part_of_the_key():
    for model in (layer(), layer(seed=1), layer(window(activation="RELU")), with_output_scale(layer(), 0.05)):
        assert behaviour(model) == behaviour(model, "reference")


def test_the_processor_and_the_instruction_set_are_part_of_the_key(builds, monkeypatch):
    nnkiln.compile(layer())
    monkeypatch.setattr(cpu, "host_identity", lambda: "another")
    nnkiln.compile(layer())
    monkeypatch.setenv("NNKILN_ISA", "portable")
    nnkiln.compile(layer())
    assert len(builds) == 3


def test_llvm_is_asked_again_about_a_processor_that_looks_different(monkeypatch):
    answers = iter(["first", "second", "third", "fourth"])
    monkeypatch.setattr(host, "_ask_llvm", lambda: next(answers))
    described = []
    for marks in ("one", "other", "one", None, None):
        monkeypatch.setattr(host, "_marks_of_x86", lambda marks=marks: marks)
        described.append(host._description.__wrapped__())
    assert described == ["first", "second", "first", "third", "fourth"]


def test_each_input_size_has_its_entry(builds):
    model = single_op("NEG", [f32(3)], f32())
    for _ in range(2):
        net = nnkiln.compile(model)
        assert [net.run(X[:size])[0].tolist() for size in (3, 2)] == [[-1, 2, -3], [-1, 2]]
    assert len(builds) == 2


def test_values_that_are_compiled_in_are_part_of_the_key(builds):
    model = single_op("SUM", [f32(1, 3), i32(1)], f32())
    for _ in range(2):
        net = nnkiln.compile(model)
        assert [net.run(X[None], [axis])[0].tolist() for axis in (0, 1)] == [[1, -2, 3], [2]]
    assert len(builds) == 2


def test_a_python_operator_is_seen_after_the_model_was_cached(monkeypatch):
    own = registry.Definition("CUSTOM:Mine", lambda node: [(3,)], lambda node, x: x, ())
    monkeypatch.setitem(registry._DEFINITIONS.registered, own.name, own)
    custom = single_op(own.name, [f32(3)], f32(3))
    assert nnkiln.compile(custom).placement[0].reason == "it has no kernel"
    try:
        nnkiln.custom_operator("Mine")(lambda x: x * 2)
        net = nnkiln.compile(custom)
        assert (net.placement[0].reason, net.run(X)[0].tolist()) == ("it is a Python function", [2, -4, 6])
    finally:
        PYTHON_OPERATORS.discard("Mine")


def test_a_fallback_is_still_told_and_still_refused():
    for _ in range(2):
        with pytest.warns(nnkiln.FallbackWarning, match="SEGMENT_SUM"):
            places = [place.backend for place in nnkiln.compile(with_a_fallback()).placement]
        assert places == ["cpu", "cpu", "reference", "cpu"]
    with pytest.raises(nnkiln.UnsupportedError, match="SEGMENT_SUM"):
        nnkiln.compile(with_a_fallback(), strict=True)


def test_cached_code_still_names_the_operator_whose_data_is_wrong():
    for _ in range(2):
        with pytest.raises(nnkiln.ExecutionError, match=r"GATHER \(operator 0\)"):
            nnkiln.compile(single_op("GATHER", [f32(3), i32(1)], f32())).run(X, [7])


def test_the_interpreter_knows_every_shape_from_the_cache(builds):
    contents = serialize(model_of(graph([f32(3)], lambda b, x: b.apply("NEG", b.apply("ABS", x)))), "tflite")
    for _ in range(2):
        interpreter = Interpreter(model_content=contents)
        interpreter.resize_tensor_input(0, [5])
        interpreter.allocate_tensors()
        assert [details["shape"].tolist() for details in interpreter.get_tensor_details()] == [[5]] * 3
    assert len(builds) == 1


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_lost_or_damaged_entry_is_made_again(entries, which, damage):
    expected = behaviour(layer())
    before = {path: path.stat().st_size for path in entries()}
    damage(entries()[which])
    assert behaviour(layer()) == expected
    assert {path: path.stat().st_size for path in entries()} == before


def test_a_network_does_not_depend_on_its_files(entries):
    [x] = random_inputs(layer(), np.random.default_rng(0))
    expected, net = nnkiln.compile(layer()).run(x), nnkiln.compile(layer())
    for path in entries():
        path.write_bytes(b"")
    np.testing.assert_array_equal(net.run(x), expected)


def test_the_reference_keeps_nothing(folder):
    nnkiln.compile(layer(), "reference")
    assert not folder.exists()


def test_a_model_that_is_no_plain_data_is_compiled_each_time(entries):
    net = nnkiln.compile(single_op("NEG", [f32(3)], f32(), note=threading.Lock()))
    assert (net.run(X)[0].tolist(), entries()) == ([-1, 2, -3], [])


@pytest.mark.slow
def test_a_new_process_with_a_warm_cache_loads_no_compiler(tmp_path):
    nnkiln.save(conv("float", (1, 32, 32, 16), (16, 3, 3, 16)), tmp_path / "model.tflite")
    script = """
        import sys, numpy, nnkiln
        print(nnkiln.compile(sys.argv[1], threads=2).run(numpy.ones((1, 32, 32, 16), "f"))[0].sum(), *sys.modules)
    """
    (cold, *all_modules), (warm, *modules) = (run_python(script, tmp_path / "model.tflite").split() for _ in range(2))
    assert cold == warm
    for heavy in ("ops.families.convolution", "compiler.lowering", "compiler.ir", "backends.cpu.kernels"):
        assert f"nnkiln.{heavy}" in all_modules
        assert f"nnkiln.{heavy}" not in modules
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert "llvmlite.binding" not in modules
    # The one family that the runtime takes names from.
    assert [name for name in modules if ".families." in name] == ["nnkiln.ops.families.control_flow"]


@pytest.mark.parametrize("is_evicted", [False, True])
def test_code_for_other_sizes_that_takes_an_entrys_name_is_not_run(is_evicted, folder):
    """It comes just before our own, or after that is evicted. Winograd's would read outside the small picture."""
    model, names = conv("float", (1, 40, 40, 32), (32, 3, 3, 32)), []
    small, large = (np.ones((1, side, side, 32), np.float32) for side in (1, 20))
    ours, theirs, later = (nnkiln.compile(model, threads=1) for _ in range(3))
    disk = ours._engine.code._disk
    remember = disk.remember

    def noted(name, *arguments):
        names.append(name)
        if not is_evicted:
            theirs.run(large)
        return remember(name, *arguments)

    disk.remember = noted
    results = ours.run(guarded(small))
    if is_evicted:
        next(folder.glob(f"*/{names[0]}")).unlink()
        theirs.run(large)
    for result in (*results, *later.run(guarded(small))):
        assert_matches(result, nnkiln.compile(model, "reference").run(small)[0])


def test_a_general_program_serves_the_next_process_at_new_sizes(builds, monkeypatch):
    model, rng = conv("int8 per channel", (1, 5, 5, 3), (4, 3, 3, 3)), np.random.default_rng(0)
    nnkiln.compile(model).run(np.zeros((2, 9, 7, 3), np.int8))
    inputs = [rng.integers(-128, 128, (*sizes, 3), np.int8) for sizes in ((1, 30, 2), (3, 1, 11))]
    expected = [nnkiln.compile(model, "reference").run(x)[0].tolist() for x in inputs]
    monkeypatch.setattr(Walk, "step", None)  # nor are its shapes worked out again
    net = nnkiln.compile(model)
    assert [net.run(x)[0].tolist() for x in inputs] == expected
    assert net.profile(inputs[0], runs=1).rows[0].output_shapes == ((1, 30, 2, 4),)
    assert len(builds) == 2
