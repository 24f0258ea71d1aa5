"""Shapes that data decides: counts, computed slices and growing loops, all compiled and in one native call."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_matches, boolean, const, f32, i8, i32, i64, model_of, opencl, single_op, weights
from support.flow import assign, call_once, counted_loop, floats, graph, ints, loop, read
from support.guard import guarded

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import CUSTOM_PREFIX, DType
from nnkiln.litert import Interpreter
from nnkiln.ops.families.suppression import BOX_WITH_NMS_LIMIT, SELECT_PROPOSALS
from nnkiln.runtime.execution import Execution

BOUND = 130
COUNTS = (5, 0, 1, 2, 3, 7, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, BOUND, 0, 1)


@pytest.fixture
def handovers(monkeypatch):
    """The stages that Python has run, or gone on from."""
    stages, go_on = [], Execution.go_on

    def record(self, stage, *rest):
        stages.extend([stage] * bool(self._stages.backend))
        return go_on(self, stage, *rest)

    monkeypatch.setattr(Execution, "go_on", record)
    return stages


@pytest.fixture
def follow(handovers):
    def run(model, frames, threads=1, **tolerance):
        """Twice through the frames. The second time there is nothing left for Python to do."""
        net, reference = nnkiln.compile(model, threads=threads, strict=True), nnkiln.compile(model, "reference")
        for _ in range(2):
            handovers.clear()
            for number, frame in enumerate(frames):
                arrays = [np.asarray(value, info.dtype) for value, info in zip(frame, net.inputs, strict=True)]
                for ours, theirs in zip(net.run(*map(guarded, arrays)), reference.run(*arrays), strict=True):
                    assert_matches(ours, theirs, what=f"frame {number}", **tolerance)
        assert not handovers
        assert {place.backend for place in net.placement} == {"cpu"}
        return net

    return run


def scored(count, size=BOUND):
    """Scores of which `count` are positive, with many ties."""
    rng = np.random.default_rng(count)
    return rng.permutation(np.where(np.arange(size) < count, 1, -1) * rng.integers(1, 20, size)).astype(np.float32)


def boxes(seed, *shape):
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 24, (*shape, 2))
    return np.concatenate([low, low + rng.integers(0, 9, low.shape)], axis=-1).astype(np.float32)


def positive(g, scores):
    return g.apply("WHERE", g.apply("GREATER", scores, floats(g, 0), like=boolean()), like=i64(1, 1))


def length(g, x, axis=0):
    return g.apply("GATHER", g.apply("SHAPE", x, like=i32(), out_type=DType.INT32), ints(g, axis))


def detector(sigma=None):
    def build(g, all_boxes, all_scores):
        places = positive(g, all_scores)
        found, scores = (g.apply("GATHER_ND", x, places) for x in (all_boxes, all_scores))
        inputs = [found, scores, ints(g, 40), floats(g, 0.3), floats(g, 0.5)]
        if sigma is None:
            chosen, count = g.apply_many("NON_MAX_SUPPRESSION_V4", inputs, [i32(), i32()])
        else:
            chosen, _, count = g.apply_many(
                "NON_MAX_SUPPRESSION_V5", [*inputs, floats(g, sigma)], [i32(), f32(), i32()]
            )
        chosen = g.apply("SLICE", chosen, ints(g, [0]), g.apply("RESHAPE", count, ints(g, [1])))
        return g.apply("GATHER", found, chosen), g.apply("GATHER", scores, chosen), count, length(g, found)

    return model_of(graph([f32(BOUND, 4), f32(BOUND)], build))


@pytest.mark.parametrize("sigma", [None, 0.3])
def test_boxes_are_filtered_and_suppressed_at_every_count(sigma, follow, builds):
    follow(detector(sigma), [(boxes(count, BOUND), scored(count)) for count in COUNTS])
    assert len(builds) <= 5


def test_quantised_rows_go_through_a_layer_at_every_count(follow, builds):
    def build(g, rows, scores):
        kept = g.apply("GATHER", rows, g.apply("RESHAPE", positive(g, scores), ints(g, [-1])))
        layer = g.apply("FULLY_CONNECTED", kept, g.add(weights(i8(21, 19, scale=0.01))), None, like=i8(scale=0.2))
        return g.apply("ADD", layer, layer, like=i8(scale=0.3, zero_point=4)), g.apply("NEG", scores)

    rows = np.random.default_rng(0).integers(-128, 128, (BOUND, 19))
    follow(
        model_of(graph([i8(BOUND, 19, scale=0.1, zero_point=-3), f32(BOUND)], build)),
        [(rows, scored(n)) for n in COUNTS],
    )
    assert len(builds) <= 4


def test_threads_share_the_work_that_a_count_gives(follow):
    def build(g, rows, scores):
        return g.apply(
            "FULLY_CONNECTED", g.apply("GATHER_ND", rows, positive(g, scores)), g.add(weights(f32(256, 256))), None
        )

    rows = np.random.default_rng(0).uniform(-1, 1, (BOUND, 256))
    net = follow(model_of(graph([f32(BOUND, 256), f32(BOUND)], build)), [(rows, scored(n)) for n in COUNTS], threads=2)
    frames = [(rows.astype(np.float32), scored(count)) for count in COUNTS]
    with ThreadPoolExecutor(3) as pool:
        for frame, (result,) in zip(frames, pool.map(lambda frame: net.run(*frame), frames), strict=True):
            np.testing.assert_array_equal(result, net.run(*frame)[0])


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_with_workers_of_its_own(follow):
    def build(g, scores):
        column = g.apply("CAST", positive(g, scores), like=f32())
        return g.apply("TANH", g.apply("MUL", column, floats(g, np.linspace(0, 0.01, 4096))))

    net = follow(model_of(graph([f32(BOUND)], build)), [[scored(100)]], threads=2)
    (expected,) = net.run(scored(100))
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not np.array_equal(net.run(scored(100), timeout=20)[0], expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_input_may_change_its_size_too(follow, builds):
    def build(g, x):
        distinct, ranks = g.apply_many("UNIQUE", [x], [f32(), i32()], idx_out_type=DType.INT32)
        return g.apply("GATHER_ND", distinct, positive(g, distinct)), ranks

    model = model_of(graph([f32(1, shape_signature=(-1,))], build))
    follow(model, [[scored(size // 2, size)] for size in COUNTS])
    assert len(builds) <= 10


@pytest.mark.parametrize(
    "use",
    [
        lambda g, x, n: g.apply("RANGE", ints(g, 0), n, ints(g, 1), like=i32()),
        lambda g, x, n: g.apply("FILL", g.apply("PACK", n, ints(g, 3), values_count=2), floats(g, 2), like=f32()),
        lambda g, x, n: g.apply("PAD", x, g.apply("RESHAPE", g.apply("PACK", n, n, values_count=2), ints(g, [1, 2]))),
        lambda g, x, n: g.apply("STRIDED_SLICE", x, ints(g, [0]), g.apply("EXPAND_DIMS", n, ints(g, 0)), ints(g, [1])),
        lambda g, x, n: g.apply_many("TOPK_V2", [x, n], [f32(), i32()]),
    ],
)
def test_a_computed_number_gives_a_shape(use, follow, builds):
    def build(g, x):
        flags = g.apply("CAST", g.apply("GREATER", x, floats(g, 0), like=boolean()), like=i32())
        return use(g, x, g.apply("SUM", flags, ints(g, [0])))

    follow(model_of(graph([f32(BOUND)], build)), [[scored(count)] for count in COUNTS])
    assert len(builds) <= 7


def seven_tenths(g, count):
    return g.apply("CAST", g.apply("MUL", g.apply("CAST", count, like=f32()), floats(g, 0.7)), like=i32())


@pytest.mark.parametrize("part", [seven_tenths, lambda g, count: g.apply("MINIMUM", count, ints(g, 7))])
def test_a_part_of_a_count_needs_no_code_for_each(part, follow, builds):
    def build(g, x):
        found = g.apply("GATHER_ND", x, positive(g, x))
        return g.apply_many("TOPK_V2", [found, part(g, length(g, found))], [f32(), i32()])

    follow(model_of(graph([f32(BOUND)], build)), [[scored(count)] for count in COUNTS])
    assert len(builds) <= 8


def test_paddings_may_be_an_input(follow, builds):
    model = model_of(graph([f32(5), i32(1, 2)], lambda g, x, edges: g.apply("NEG", g.apply("PAD", x, edges))))
    net = follow(model, [(range(5), [[count + 1, BOUND + 1 - count]]) for count in COUNTS])
    assert len(builds) == 1
    with pytest.raises(nnkiln.InputError, match="PAD"):
        net.run(np.zeros(5, np.float32), np.int32([[-9, 1]]))
    assert net.run(np.ones(5, np.float32), np.int32([[0, 1]]))[0].tolist() == [-1] * 5 + [0]


def test_a_computed_number_that_is_out_of_range_fails_that_run_alone(follow):
    def build(g, x):
        return g.apply("SLICE", x, ints(g, [0]), g.apply("CAST", g.apply("GATHER", x, ints(g, [0])), like=i32()))

    net = follow(model_of(graph([f32(4)], build)), [[[2, 0, 0, 0]]])
    for size in (5, -7, 2e9):
        with pytest.raises(nnkiln.ExecutionError, match=r"with the computed .*SLICE"):
            net.run([size, 0, 0, 0])
    assert net.run([4, 3, 2, 1])[0].tolist() == [4, 3, 2, 1]


def test_a_python_operator_after_a_count_runs_once_in_each_run():
    lengths = []
    nnkiln.custom_operator("Measure")(lambda x: lengths.append(len(x)) or x)

    def build(g, x):
        return g.apply("NEG", g.apply(f"{CUSTOM_PREFIX}Measure", g.apply("GATHER_ND", x, positive(g, x)))), x

    net = nnkiln.compile(model_of(graph([f32(BOUND)], build)))
    for x in map(scored, COUNTS):
        found, same = net.run(x)
        assert (found.tolist(), same.tolist()) == ((-x[x > 0]).tolist(), x.tolist())
        assert not np.shares_memory(same, x)
    assert tuple(lengths) == COUNTS


def test_a_kernel_that_fails_names_its_operator(follow):
    model = model_of(graph([f32(4), f32(6)], lambda g, table, x: g.apply("GATHER_ND", table, positive(g, x))))
    net = follow(model, [(range(4), [1, 1, 0, 0, 0, 0])])
    with pytest.raises(nnkiln.ExecutionError, match=r"GATHER_ND \(operator 2\).*out of range"):
        net.run([0.0] * 4, [1, 0, 0, 0, 0, 1])


def test_state_moves_once_in_each_run_and_clones_have_their_own(follow):
    def main(g, x):
        call_once(g, 1)
        assign(g, "runs", g.apply("ADD", read(g, "runs", f32()), floats(g, 1)))
        found = g.apply("MUL", g.apply("GATHER_ND", x, positive(g, x)), read(g, "runs", f32()))
        assign(g, "runs", g.apply("ADD", read(g, "runs", f32()), floats(g, 2)))
        return found

    model = model_of(graph([f32(BOUND)], main), graph([], lambda g: assign(g, "runs", floats(g, 0))))
    net, ones = follow(model, [[scored(count)] for count in (3, 0, 9)]), np.ones(BOUND, np.float32)
    twins = net, net.clone(), pickle.loads(pickle.dumps(net))
    assert [each.run(ones)[0][0] for each in twins * 2] == [19] * 3 + [22] * 3
    net.reset()
    assert net.run(ones)[0][0] == 1


def appended(g, rows, row, axis=0):
    return g.apply("CONCATENATION", rows, row, axis=axis)


@pytest.mark.parametrize("start", [0, 1, 3])
def test_a_loop_appends_rows(start, follow, builds):
    def step(g, i, rows, row):
        return appended(g, rows, row), g.apply("ADD", row, g.apply("CAST", i, like=f32()))

    first = np.arange(start * 5).reshape(start, 5)
    follow(counted_loop([f32(start, 5), f32(1, 5)], step), [(count, first, [range(5)]) for count in COUNTS])
    assert len(builds) <= 8


def test_a_loop_reads_all_that_it_has_appended(follow):
    def step(g, i, keys, query):
        scores = g.apply("SOFTMAX", g.apply("BATCH_MATMUL", query, keys, adj_y=True), beta=1.0)
        mixed = g.apply("TANH", g.apply("SUB", g.apply("BATCH_MATMUL", scores, keys), query))
        return appended(g, keys, mixed, axis=1), mixed

    keys, query = np.random.default_rng(0).uniform(-1, 1, (2, 2, 1, 8))
    follow(counted_loop([f32(2, 1, 8), f32(2, 1, 8)], step), [(count, keys, query) for count in (3, 0, 17, 40)])


def test_growing_tensors_may_trade_places_and_give_their_lengths(follow):
    def step(g, i, newer, older, size, cache):
        at = g.apply("RESHAPE", i, ints(g, [1]))
        return appended(g, newer, older), newer, length(g, newer), g.apply("DYNAMIC_UPDATE_SLICE", cache, at, at)

    model = counted_loop([i32(2), i32(1), i32(), i32(40)], step)
    follow(model, [(count, [1, 2], [3], 0, range(40, 80)) for count in (4, 0, 1, 2, 3, 12)])


def test_a_loop_may_end_by_a_shape_and_be_followed_by_another(follow):
    def main(g, x):
        (x,) = loop(g, [g.apply("GATHER_ND", x, positive(g, x))])
        return g.apply("SUM", loop(g, [g.apply("SLICE", x, ints(g, [0]), ints(g, [7]))])[0], ints(g, [0])), x

    inner = [f32(1, shape_signature=(-1,))]
    test = graph(inner, lambda g, x: g.apply("LESS", length(g, x), ints(g, 20), like=boolean()))
    body = graph(inner, lambda g, x: appended(g, g.apply("NEG", x), floats(g, [1, 2])))
    follow(model_of(graph([f32(BOUND)], main), test, body), [[scored(count)] for count in (3, 0, 19, 20, 50)])


def test_python_leaves_a_long_loop_to_generated_code_in_its_first_run(handovers):
    net = nnkiln.compile(counted_loop([i8(1), i8(1)], lambda g, i, x, item: (appended(g, x, item), item)))
    assert net.run(5000, [1], [2])[0].tolist() == [1] + [2] * 5000
    assert len(handovers) < 100


def test_an_interpreter_has_the_shapes_of_its_last_run():
    model = detector()
    interpreter, reference = Interpreter(model_content=serialize(model)), nnkiln.compile(model, "reference")
    for size, count in ((BOUND, 7), (BOUND, 0), (50, 9), (BOUND, 30), (50, 9)):
        inputs = boxes(count, size), scored(count, size)
        for index, array in enumerate(inputs):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in enumerate(inputs):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        for details, expected in zip(interpreter.get_output_details(), reference.run(*inputs), strict=True):
            assert tuple(details["shape"]) == expected.shape
            assert_matches(np.asarray(interpreter.get_tensor(details["index"])), expected)


def test_a_loop_that_grows_without_end_times_out(follow):
    net = follow(counted_loop([i8(1), i8(1)], lambda g, i, x, item: (appended(g, x, item), item)), [(5, [1], [2])])
    with pytest.raises(TimeoutError):
        net.run(2**31 - 1, [1], [2], timeout=0.05)
    assert net.run(2, [1], [2])[0].tolist() == [1, 2, 2]


def test_a_profile_has_the_kernels_of_every_stage():
    rows = nnkiln.compile(detector(), strict=True).profile(boxes(0, BOUND), scored(20), runs=2)
    assert {"WHERE", "NON_MAX_SUPPRESSION_V4", "GATHER"} <= {each.name for row in rows for each in row.operators}


@pytest.mark.parametrize(("kernel", "limit"), [(0, -1), (0, 3), (1, 4), (2, -1), (0, 0)])
def test_nnapis_suppression_by_class(kernel, limit, follow):
    def frame(rows):
        images = np.sort(np.random.default_rng(rows).integers(0, 4, rows))
        return scored(2 * rows, 3 * rows).reshape(rows, 3), boxes(rows, rows, 3).reshape(rows, 12) // 3, images

    tensors = [f32(1, 3, shape_signature=(-1, 3)), f32(1, 12, shape_signature=(-1, 12)), i32(1, shape_signature=(-1,))]
    settings = map(const, [2.0, limit, kernel, 0.3, 0.5, 1.5])
    follow(
        single_op(BOX_WITH_NMS_LIMIT, [*tensors, *settings], [f32(), f32(), i32(), i32()]),
        list(map(frame, (0, 2, 14, 61))),
    )


@pytest.mark.parametrize(("before", "after", "least_side"), [(-1, -1, 1.0), (9, 3, 0.0), (99, 0, 2.0), (5, 5, 9.0)])
def test_nnapis_proposals(before, after, least_side, follow):
    inputs = [f32(2, 40), f32(2, 40, 4), f32(2, 2), *map(const, [before, after, 0.3, least_side])]
    frames = [(scored(n, 80).reshape(2, 40), boxes(n, 2, 40), [[12, 30], [30, 20]]) for n in (10, 50, 80)]
    follow(single_op(SELECT_PROPOSALS, inputs, [f32(), f32(), i32()]), frames)


def test_a_device_leaves_light_work_at_any_count_to_the_cpu(builds):
    opencl.require()
    model = model_of(graph([f32(BOUND)], lambda g, x: g.apply("NEG", g.apply("GATHER_ND", x, positive(g, x)))))
    net = nnkiln.compile(model, "opencl")
    with pytest.warns(
        nnkiln.FallbackWarning, match=r"on the cpu back end instead of opencl:\s+GATHER_ND.*depend on data"
    ):
        for x in map(scored, COUNTS):
            assert_matches(net.run(x)[0], -x[x > 0])
    assert len(builds) <= 3
