"""A large batch goes through its first layers in pieces, while the next is on its way to the device."""

import numpy as np
import pytest
from support import assert_matches, check, f32, i32, model_of, opencl, random_inputs
from support.flow import floats, graph, ints
from support.layers import filtered, image

import nnkiln
from nnkiln.backends.opencl import driver, queues
from nnkiln.backends.opencl.executable import OpenClExecutable
from nnkiln.backends.opencl.image import Pieces
from nnkiln.compiler.schedule import pieces

IMAGE_BYTES = 8 * 7 * 16 * 4


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    opencl.pretend(monkeypatch, opencl.with_own_memory)
    monkeypatch.setattr(pieces, "LEAST_PIECE_BYTES", 100)


@pytest.fixture
def loaded(monkeypatch):
    executables, load = [], OpenClExecutable.__init__
    monkeypatch.setattr(OpenClExecutable, "__init__", lambda e, *rest: executables.append(e) or load(e, *rest))
    return executables


def starts(executable):
    return [command.starts for command in executable.image.commands if isinstance(command, Pieces)]


def two_layers(batch, scheme="float", before=lambda b, x: x, after=lambda b, x, y: y):
    def build(b, x):
        first = filtered(b, before(b, x), scheme, 16, (3, 3), activation="RELU6")
        return after(b, x, filtered(b, first, scheme, 16, activation="RELU6"))

    return model_of(graph([image(scheme, batch, 8, 7, 16)], build))


def over_the_batch(b, x, y):
    return b.apply("MEAN", y, ints(b, [0]))


def inputs_of(model):
    return random_inputs(model, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("scheme", "batch", "expected"), [("float", 8, [0, 2, 4, 6]), ("int8 per channel", 5, [0, 2, 3])]
)
def test_the_last_piece_ends_with_the_batch(scheme, batch, expected, loaded):
    check(two_layers(batch, scheme), runs=2)
    assert starts(loaded[0]) == [expected]


def test_copies_leave_no_events_behind_where_pyopencl_makes_them(monkeypatch, loaded):
    monkeypatch.setattr(driver, "library", lambda: None)  # as on Windows
    check(two_layers(8, after=over_the_batch), runs=2)
    [session] = loaded[0]._idle
    assert session._stream._copies._copies == []


def test_a_depthwise_filter_feeds_its_projection_within_the_pieces(loaded):
    def build(b, x):
        return filtered(b, filtered(b, x, "float", size=(3, 3), activation="RELU6"), "float", 16)

    check(model_of(graph([f32(8, 8, 7, 16)], build)))
    [step] = loaded[0].image.commands
    assert (len(step.starts), len(step.body)) == (4, 1)


def test_a_small_batch_and_shared_memory_need_no_pieces(monkeypatch, loaded):
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "LEAST_PIECE_BYTES", 10 * IMAGE_BYTES)
        nnkiln.compile(two_layers(8), "opencl")
    opencl.pretend(monkeypatch, opencl.with_shared_memory)
    nnkiln.compile(two_layers(8), "opencl")
    assert list(map(starts, loaded)) == [[], []]


def test_each_byte_crosses_once_and_beside_the_kernels(traffic, monkeypatch):
    """The host waits only once all is enqueued, and a piece's kernels wait for no later piece's copy."""
    model, log, launcher = two_layers(8), [], queues.Queue.launcher

    def logging(name, method):
        return lambda queue, *rest, **options: log.append((name, queue)) or method(queue, *rest, **options)

    def logged_launcher(queue, *rest):
        return lambda launch=launcher(queue, *rest): log.append(("launch", queue)) or launch()  # noqa: B008

    monkeypatch.setattr(queues.Queue, "launcher", logged_launcher)
    for name in ("write", "read"):
        monkeypatch.setattr(queues.Queue, name, logging(name, getattr(queues.Queue, name)))
    network, [x] = nnkiln.compile(model, "opencl"), inputs_of(model)
    [first] = network.run(x)
    log.clear()
    traffic.clear()
    np.testing.assert_array_equal(network.run(x)[0], first)
    kernels = next(queue for name, queue in log if name == "launch")
    order = "".join(name[0] if queue is kernels else name[0].upper() for name, queue in log)
    assert order.replace("ll", "l") == "w" + "Wl" * 4 + "R" * 4 + "r"
    assert traffic.staged == 2 * x.nbytes <= traffic.copied <= 2 * x.nbytes + 5 * 512
    assert traffic.allocations == []


@pytest.mark.parametrize(
    ("after", "is_in_pieces"),
    [
        (over_the_batch, True),
        (lambda b, x, y: (y, b.apply("ADD", x, y, fused_activation_function="NONE")), True),
        (lambda b, x, y: filtered(b, b.apply("REVERSE_V2", y, ints(b, [0])), "float", 16), True),
        (lambda b, x, y: (y, over_the_batch(b, x, y)), True),
        (lambda b, x, y: b.apply("CONCATENATION", x, y, axis=0), False),
        (lambda b, x, y: b.apply("MUL", y, floats(b, np.arange(5).reshape(5, 1, 1, 1))), True),
    ],
)
def test_what_follows_may_mix_images_or_read_earlier_tensors(after, is_in_pieces, loaded):
    check(two_layers(5, after=after), runs=2)
    assert bool(starts(loaded[0])) == is_in_pieces


@pytest.mark.parametrize(
    "before",
    [
        lambda b, x: b.apply("REVERSE_V2", x, ints(b, [0])),
        lambda b, x: b.apply("MUL", x, floats(b, np.arange(5).reshape(5, 1, 1, 1))),
        lambda b, x: b.apply("GATHER", x, ints(b, [1, 0, 4, 4, 2])),
    ],
)
def test_a_layer_that_must_know_its_image_is_not_cut(before, loaded):
    check(two_layers(5, before=before))
    assert starts(loaded[0]) == []


def test_an_input_that_all_images_share_goes_whole_and_a_bad_index_is_told(loaded):
    def build(b, x, shift, picks):
        return b.apply("GATHER", filtered(b, b.apply("ADD", x, shift), "float", 16, (3, 3)), picks)

    model = model_of(graph([f32(4, 8, 7, 16), f32(16), i32(2)], build))
    network, (x, shift, _) = nnkiln.compile(model, "opencl"), inputs_of(model)
    with pytest.raises(nnkiln.ExecutionError, match="out of range"):
        network.run(x, shift, [0, 4])
    [expected] = nnkiln.compile(model, "reference").run(x, shift, [3, 0])
    assert_matches(network.run(x, shift, [3, 0])[0], expected)
    assert starts(loaded[0]) == [[0, 1, 2, 3]]


def test_arrays_on_the_device_are_cut_there(loaded, traffic):
    model = two_layers(5)
    [x] = inputs_of(model)
    [expected], [executable] = nnkiln.compile(model, "opencl").run(x), loaded
    held, result = executable.home.hold(x), executable.home.empty(x.shape, x.dtype)
    traffic.clear()
    executable((held, result))
    assert traffic.crossed < 100
    np.testing.assert_array_equal(result.fetch(), expected)


@pytest.mark.parametrize("after", [lambda b, x, y: y, over_the_batch])
def test_one_general_program_cuts_any_batch(after, built, traffic, monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_PIECE_BYTES", 1 << 18)  # a usual picture of this model is a few kilobytes
    monkeypatch.setattr(pieces, "_LAUNCHES_TO_A_PIECE", 1 << 18)
    monkeypatch.setattr(pieces, "_MOST_IMAGES_TO_A_PIECE", 100)
    model, counts = two_layers(1, after=after), []
    network, reference = nnkiln.compile(model, "opencl", strict=True), nnkiln.compile(model, "reference")
    for shape in ((3, 8, 7), (301, 8, 7), (1, 5, 9), (151, 3, 3), (1000, 2, 1)):
        x = np.random.default_rng(0).uniform(-1, 1, (*shape, 16)).astype(np.float32)
        traffic.clear()
        assert_matches(network.run(x)[0], reference.run(x)[0])
        counts.append(sum(nbytes > 4 and nbytes % 64 == 4 for nbytes in traffic.writes))
    assert (counts[:3], counts[4], len(built)) == ([1, 4, 1], 4, 2)


def test_a_batch_can_be_given_up_between_its_pieces(monkeypatch):
    model, waits = two_layers(8), []
    network, [x] = nnkiln.compile(model, "opencl"), inputs_of(model)
    [expected], wait_for = network.run(x), queues.Queue.wait_for

    def interrupted(queue, event):
        waits.append(wait_for(queue, event))
        if len(waits) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(queues.Queue, "wait_for", interrupted)
    with pytest.raises(KeyboardInterrupt):
        network.run(-x)
    np.testing.assert_array_equal(network.run(x)[0], expected)


def test_a_profile_counts_the_work_of_all_pieces():
    model = two_layers(8)
    rows = nnkiln.compile(model, "opencl").profile(*inputs_of(model), runs=1).rows
    assert sum(row.multiply_adds for row in rows) == 8 * 8 * 7 * 16 * 16 * (9 + 1)
