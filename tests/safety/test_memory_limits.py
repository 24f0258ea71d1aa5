"""What cannot fit in memory is refused before it is allocated."""

import resource
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from nnapi.models import F32, Net, compiled, fails
from support import boolean, c64, const, f16, f32, i8, i32, i64, model_of, random_inputs, single_op, variable
from support.extremes import chain
from support.flow import floats, graph, ints, loop
from support.layers import conv

import nnkiln
from nnkiln.cli import main
from nnkiln.formats import serialize
from nnkiln.graph import OutOfMemory, SparseLevel, Sparsity, cgroups, memory
from nnkiln.litert import Interpreter
from nnkiln.ops import effort

ROOM = 256 << 20
SIDE = 4096  # a square of float32 takes 64 MiB


@pytest.fixture
def cramped(monkeypatch):
    """The process may take ROOM more, by NumPy's own books. Gives a function that tells the most that it took."""
    tracemalloc.start()
    monkeypatch.setattr(memory, "room", lambda: [(ROOM - tracemalloc.get_traced_memory()[0], "the test")])
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def empty_sparse(rows, columns):
    level = SparseLevel(0, np.zeros(rows + 1, np.int32), np.zeros(0, np.int32))
    sparsity = Sparsity((0, 1), (), (SparseLevel(rows), level))
    return replace(f32(rows, columns), data=np.zeros(0, np.uint8), sparsity=sparsity)


def outer(g, x):
    return g.apply("FULLY_CONNECTED", x, x, None)


def many_weights(g, x):
    return [g.apply("FULLY_CONNECTED", x, g.add(empty_sparse(SIDE, SIDE)), None) for _ in range(5)]


def many_results(g, x):
    return [outer(g, x) for _ in range(5)]


def long_lived(g, x):
    squares = many_results(g, x)
    for square in squares * 2:
        x = g.apply("FULLY_CONNECTED", square, g.apply("RESHAPE", x, ints(g, [1, -1])), None)
    return x


TOO_LARGE = {
    "2**32 outputs": single_op(
        "FULLY_CONNECTED", [i8(1 << 16, 1, scale=1), i8(1 << 16, 1, scale=1), None], i8(scale=1)
    ),
    "outputs": model_of(graph([f32(SIDE, 1)], many_results)),
    "live tensors": model_of(graph([f32(SIDE, 1)], long_lived)),
    "sparse weights": model_of(graph([f32(1, SIDE)], many_weights)),
    "state": single_op("SLICE", [variable(f32(5 * SIDE, SIDE)), const([0, 0]), const([1, 1])], f32()),
    "inputs": single_op("SLICE", [f32(5 * SIDE, SIDE), const([0, 0]), const([1, 1])], f32()),
    "a table": single_op("RANGE", [const(0), const(1 << 25), const(1)], i32()),
}


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("case", TOO_LARGE)
def test_compile_refuses_at_once_with_the_figures(case, name, cramped):
    with pytest.raises(
        OutOfMemory, match=r"not enough memory for .* about [\d.]+ [MG]iB, and the test leaves [\d.]+ M"
    ):
        nnkiln.compile(serialize(TOO_LARGE[case]), name, threads=1)
    assert cramped() < ROOM / 4


def half_weights(g, x):
    weights = g.apply("CAST", g.constant(np.ones((SIDE, SIDE // 3), np.float16)), like=f32())
    return g.apply("GATHER", g.apply("MUL", weights, floats(g, 2)), x)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lambda: model_of(graph([i32(1)], half_weights)), "cpu"),
        (lambda: single_op("ADD", [f32(SIDE, SIDE // 3), f32(1)], f32()), "reference"),
        (lambda: single_op("FULLY_CONNECTED", [f32(1 << 23, 1), const([[2.0]]), None], f32()), "cpu"),
    ],
    ids=["folded weights", "arithmetic", "a long batch"],
)
def test_what_fits_well_is_not_refused(model, name, cramped):
    network = nnkiln.compile(model(), name, threads=1)
    assert (network.run(*(np.ones(info.shape, info.dtype) for info in network.inputs))[0] == 2).all()
    assert cramped() < ROOM


def test_a_new_size_is_refused_and_the_network_still_works(backend, request):
    network, cramped = nnkiln.compile(model_of(graph([f32(2, 1)], outer)), backend), request.getfixturevalue("cramped")
    with pytest.raises(nnkiln.ExecutionError, match="not enough memory"):
        network.run(np.ones((3 * SIDE, 1), np.float32))
    assert network.run([[1], [2]])[0].tolist() == [[1, 2], [2, 4]]
    assert cramped() < ROOM / 4


def test_outputs_that_the_caller_keeps_count(request):
    network, cramped = nnkiln.compile(model_of(graph([f32(SIDE, 1)], outer))), request.getfixturevalue("cramped")
    with pytest.raises(OutOfMemory, match="the outputs"):
        [network.run(np.ones((SIDE, 1), np.float32)) for _ in range(5)]
    assert cramped() < ROOM


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_tensor_that_grows_in_a_loop_is_stopped(name, cramped):
    test = graph([f32(1)], lambda g, x: g.constant(np.array(True)))
    body = graph([f32(1)], lambda g, x: g.apply("CONCATENATION", *[x] * 16))
    network = nnkiln.compile(model_of(graph([f32(1)], lambda g, x: loop(g, [x])), test, body), name, threads=1)
    with pytest.raises(OutOfMemory):
        network.run([1.0])
    assert cramped() < ROOM


def test_folding_does_not_enlarge_constants_without_end(monkeypatch):
    def build(g, x):
        constant = floats(g, [1] * 64)
        for _ in range(11):
            constant = g.apply("TILE", constant, ints(g, [4]))
        return g.apply("ADD", x, g.apply("REDUCE_MAX", constant, ints(g, [0])))

    monkeypatch.setattr("nnkiln.transform.specialize._FOLDED_IN_ALL", 1 << 16)
    tensors = nnkiln.compile(model_of(graph([f32(1)], build)), threads=1)._engine.prepare().walk.tensors
    assert sum(tensor.size for tensor in tensors if tensor.data is not None) < 1 << 17


def test_the_other_interfaces_refuse_too(cramped, tmp_path, capsys):
    nnkiln.save(TOO_LARGE["outputs"], path := tmp_path / "model.tflite")
    with pytest.raises(RuntimeError, match="not enough memory"):
        Interpreter(path).allocate_tensors()
    with pytest.raises(SystemExit):
        main(["bench", str(path)])
    assert "not enough memory" in capsys.readouterr().err
    net = Net()
    resized = net.finish(net.op("RESIZE_BILINEAR", [net.input(F32, 1, 2, 2, 1), 3 * SIDE, 3 * SIDE], F32))
    with fails("OUT_OF_MEMORY", "the test leaves"):
        compiled(resized).run(np.zeros((1, 2, 2, 1), np.float32))


@pytest.mark.parametrize(
    "model",
    [
        conv("int8", (1, 100, 100, 1), (32, 1, 1, 1)),
        conv("hybrid", (1, 100, 100, 32), (2, 3, 3, 32)),
        chain(lambda g, x: g.apply("GELU", x), 1, f32(300, 300)),
        single_op("SOFTMAX", [i8(300, 300, scale=0.1)], i8(scale=1 / 256, zero_point=-128), beta=1.0),
        single_op("DEQUANTIZE", [i8(300, 300, scale=0.1, zero_point=3)], f32()),
        single_op("DIV", [f16(300, 300), f16(300, 300)], f16()),
        single_op("CAST", [f16(300, 300)], i64()),
        single_op("MEAN", [i8(45_000, 2), const([1])], i8()),
        single_op("TILE", [f32(3, 3), const([100, 100])], f32()),
        single_op("WHERE", [boolean(*[4] * 8)], i64()),
        single_op("RESIZE_BILINEAR", [f32(1, 1, 500, 1), const([500, 1])], f32()),
        single_op("RESIZE_NEAREST_NEIGHBOR", [f32(1, 500, 1, 1), const([1, 500])], f32()),
        single_op("RFFT2D", [f32(500, 2), const([1, 512])], c64()),
    ],
    ids=lambda model: model.subgraphs[0].operators[0].name,
)
def test_the_reference_takes_no_more_than_it_asked_for(model, monkeypatch):
    def measured(node, definition, compute, _):
        compute()  # which may import and fill tables
        tracemalloc.start()
        results, peak = compute(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        peaks.append(peak - effort.working_bytes(node, definition))
        return results

    peaks = []
    monkeypatch.setattr(effort, "_within_limits", measured)
    nnkiln.compile(model, "reference").run(*random_inputs(model, np.random.default_rng(0)))
    assert peaks[0] < 1 << 17  # NumPy's own buffers


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": 900,
                "a/memory.current": 700,
                "a/memory.stat": "anon 5\nactive_file 30\ninactive_file 70",
            },
        ),
        (
            "4:memory:/x",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
        ),
        (
            "0::/a/b",
            {
                "meminfo": "MemAvailable: 9 kB\nSwapFree: 9 kB",
                "a/b/memory.max": 900,
                "a/b/memory.current": 900,
                "a/b/memory.stat": "slab_reclaimable 100",
                "a/memory.swap.max": 500,
                "a/memory.swap.current": 300,
            },
        ),
        (
            "4:memory:/",
            {
                "meminfo": "MemAvailable: 9 kB\nSwapFree: 9 kB",
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.memsw.limit_in_bytes": 1800,
                "memory/memory.memsw.usage_in_bytes": 1500,
            },
        ),
    ],
)
def test_a_cgroup_leaves_its_limit_and_its_swap_less_all_but_caches(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    assert min(memory.room()) == (300, "the process's cgroup")


@pytest.mark.parametrize(("kind", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")])
def test_a_ulimit_leaves_what_the_process_has_not_taken(kind, flag, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda asked: (1 << 40 if asked == kind else resource.RLIM_INFINITY,))
    left = {name: nbytes for nbytes, name in memory.room()}
    assert 1 << 39 < left[f"`ulimit {flag}`"] < (1 << 40) - (1 << 20)
    assert 0 < left["the machine"] < 1 << 50
