"""Each constant is in memory and on disk once for each layout, whatever sizes and signatures use it."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support import f16, f32, i32, model_of, random_inputs, single_op
from support.flow import graph
from support.layers import conv, fully_connected, layer
from support.models import weights

import nnkiln
from nnkiln.backends.cpu.kernels import packing
from nnkiln.formats.files import read_file
from nnkiln.graph import Signature, Tensor, encoding, mapping
from nnkiln.runtime import engine_of

WEIGHT_BYTES = 4 * 256 * 512
ROWS = (48, 96, 144)  # which all take the same tile


def dense(rows=ROWS[0]):
    return fully_connected("float", (rows, 512), (256, 512))


def largest_constant(network):
    image = engine_of(network).prepare().whole.executable.image
    return max(image.constants, key=lambda array: array.nbytes)


def at_rows(model, rows, **options):
    [subgraph] = model.subgraphs
    return nnkiln.compile(model, shapes={subgraph.tensors[subgraph.inputs[0]].name: (rows, 512)}, **options)


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


@pytest.fixture
def packings(monkeypatch):
    """The shapes of the panels that are filled."""
    packed, shapes = packing.packed, []

    def noting(shape, dtype, fill, *recipe):
        return packed(shape, dtype, lambda panels: (shapes.append(shape), fill(panels)), *recipe)

    monkeypatch.setattr(packing, "packed", noting)
    return shapes


@pytest.fixture
def all_files_are_mapped(monkeypatch, tmp_path):
    monkeypatch.setattr(mapping, "FEWEST_BYTES", 100_000)
    (tmp_path / "probe").write_bytes(bytes(100_000))
    if not is_mapped(read_file(tmp_path / "probe")):
        pytest.skip("this system or its disk gives no leases")


def is_mapped(array):
    return mapping._file_of(array) is not None


@pytest.mark.parametrize("megabytes", ["0", "100"])
def test_signatures_share_packed_weights(packings, monkeypatch, megabytes):
    monkeypatch.setenv("NNKILN_CACHE_MB", megabytes)
    [first] = dense().subgraphs
    tensors = [
        t if t.data is not None else t.with_shape((ROWS[1], t.shape[1]) if t.rank == 2 else ()) for t in first.tensors
    ]
    ends = {"x": first.inputs[0]}, {"y": first.outputs[0]}
    signatures = Signature("short", 0, *ends), Signature("long", 1, *ends)
    short = nnkiln.compile(
        replace(model_of(first, replace(first, tensors=tuple(tensors))), signatures=signatures), threads=1
    )
    long = short.signature("long")
    assert np.shares_memory(largest_constant(short), largest_constant(long))
    assert len(packings) == 1
    x = np.random.default_rng(0).random((ROWS[1], 512), np.float32)
    np.testing.assert_array_equal(long.run(x)[0][: ROWS[0]], short.run(x[: ROWS[0]])[0])


def test_other_sizes_and_thread_counts_find_the_weights_on_disk(packings, entries):
    x = np.random.default_rng(0).random((ROWS[-1], 512), np.float32)
    results = [at_rows(dense(), rows, threads=1).run(x[:rows])[0][: ROWS[0]] for rows in ROWS]
    assert len(packings) == 1
    assert WEIGHT_BYTES < size_of(entries()) < 1.2 * WEIGHT_BYTES
    np.testing.assert_array_equal(results, [results[0]] * len(ROWS))


@pytest.mark.parametrize("megabytes", ["0", "100"])
def test_a_general_program_takes_the_layout_of_the_exact_one(packings, monkeypatch, megabytes):
    monkeypatch.setenv("NNKILN_CACHE_MB", megabytes)
    model = conv("float", (1, 7, 7, 160), (384, 1, 1, 160))
    network, x = nnkiln.compile(model, threads=1), np.random.default_rng(0).random((2, 5, 9, 160), np.float32)
    np.testing.assert_allclose(network.run(x), nnkiln.compile(model, "reference").run(x), atol=1e-5)
    assert len(packings) == 1


def test_widened_weights_are_not_kept(monkeypatch):
    def build(b, x):
        return b.apply("FULLY_CONNECTED", x, b.apply("DEQUANTIZE", b.add(weights(f16(256, 512), 0)), like=f32()), None)

    def noting(tensor, value):
        made.append(weakref.ref(folded := with_value(tensor, value)))
        return folded

    made, with_value = [], Tensor.with_value
    model = model_of(graph([f32(4, 512)], build))
    monkeypatch.setattr(Tensor, "with_value", noting)
    network = nnkiln.compile(model)
    results = [network.run(np.ones((rows, 512), np.float32))[0][0] for rows in (4, 9)]
    gc.collect()
    assert made
    assert not any(reference() for reference in made)
    np.testing.assert_allclose(*results, atol=1e-4)


def test_a_table_that_is_read_where_it_lies_is_copied_nowhere(entries):
    model = single_op("GATHER", [weights(f32(1000, 64), 0), i32(3)], f32())
    table = model.subgraphs[0].tensors[model.subgraphs[0].operators[0].inputs[0]]
    for _ in range(2):
        network = nnkiln.compile(model)
        assert np.shares_memory(largest_constant(network), table.data)
        np.testing.assert_array_equal(network.run([5, 0, 999])[0], table.value[[5, 0, 999]])
    assert size_of(entries()) < table.nbytes / 10


@pytest.mark.parametrize("scheme", ["int8x4", "hybrid int2"])
def test_unpacked_weights_are_not_kept(scheme):
    model = fully_connected(scheme, (1, 512), (256, 512))
    tensor = max(model.subgraphs[0].tensors, key=lambda tensor: tensor.size)
    unpacked = weakref.ref(value := tensor.value)
    network = nnkiln.compile(model)
    del value
    gc.collect()
    assert (unpacked(), tensor.bytes_to_decode) == (None, tensor.size)
    x = random_inputs(model, np.random.default_rng(0))
    np.testing.assert_allclose(network.run(*x)[0], nnkiln.compile(model, "reference").run(*x)[0], atol=1e-5)


@pytest.mark.parametrize("scheme", ["int8x4", "hybrid int4"])
def test_a_compile_unpacks_one_layer_at_a_time(scheme, monkeypatch):
    def build(b, x):
        layers = [layer(scheme, b.tensors[x], (256, 512), seed=seed)[1:] for seed in range(5)]
        return [b.apply("FULLY_CONNECTED", x, b.add(w), b.add(bias), like=y) for w, bias, y in layers]

    def noting(data, dtype, shape):
        elements = decode(data, dtype, shape)
        if elements.size == 256 * 512:
            unpacked.append(weakref.ref(elements.base))
            alive.append(sum(reference() is not None for reference in unpacked))
        return elements

    unpacked, alive, decode = [], [], encoding.decode
    model = model_of(graph([layer(scheme, (1, 512), (256, 512))[0]], build))
    monkeypatch.setattr(encoding, "decode", noting)
    network = nnkiln.compile(model)
    assert max(alive, default=0) <= (0 if scheme.startswith("hybrid") else 2)  # those are read as they are stored
    x = random_inputs(model, np.random.default_rng(0))
    np.testing.assert_allclose(network.run(*x), nnkiln.compile(model, "reference").run(*x), atol=1e-5)


@pytest.mark.parametrize("megabytes", ["0", "100"])
def test_packed_weights_go_with_their_last_network(monkeypatch, megabytes):
    monkeypatch.setenv("NNKILN_CACHE_MB", megabytes)
    network = nnkiln.compile(dense())
    panels = weakref.ref(largest_constant(network).base)
    del network
    gc.collect()
    assert panels() is None


@pytest.mark.usefixtures("all_files_are_mapped")
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
    ],
)
def test_networks_outlive_their_mapped_files(entries, tmp_path, damage):
    model = conv("float", (1, 12, 12, 64), (64, 3, 3, 64))
    nnkiln.save(model, path := tmp_path / "model.tflite")
    [x] = random_inputs(model, np.random.default_rng(0))
    x[0, 3, 3] = 1e9  # so that Winograd's guard reads its own copy
    wider = np.tile(x, (1, 1, 2, 1))
    networks = [nnkiln.compile(path) for _ in ("cold", "warm")]
    assert all(is_mapped(largest_constant(network)) for network in networks)
    expected = networks[0].run(x)
    for each in (*entries(), path):
        damage(each)
    for network in (*networks, nnkiln.compile(model)):
        np.testing.assert_array_equal(network.run(x), expected)
        np.testing.assert_allclose(network.run(wider), nnkiln.compile(model, "reference").run(wider), 1e-3, 1e-3)


@pytest.mark.usefixtures("all_files_are_mapped")
def test_a_damaged_pack_is_written_again(entries, builds):
    [x] = random_inputs(dense(), np.random.default_rng(0))
    expected = nnkiln.compile(dense()).run(x)
    with entries()[0].open("r+b") as stream:
        stream.seek(WEIGHT_BYTES // 2)
        stream.write(b"wrong")
    for _ in range(2):
        np.testing.assert_array_equal(nnkiln.compile(dense()).run(x), expected)
    assert len(builds) == 2


def test_weights_that_the_cache_cannot_hold_are_still_used(entries, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "1")
    model = fully_connected("float", (1, 1024), (512, 1024))
    x = random_inputs(model, np.random.default_rng(0))
    for _ in range(2):
        np.testing.assert_allclose(nnkiln.compile(model).run(*x), nnkiln.compile(model, "reference").run(*x), atol=1e-4)
    assert size_of(entries()) < 100_000
