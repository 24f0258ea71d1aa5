"""Circle's Huffman-coded weights."""

import heapq
import pickle
import struct
from collections import Counter

import numpy as np
import pytest
from support import assert_matches, i8, i32, random_inputs, run_litert, single_op, weights

import nnkiln
from nnkiln import formats
from nnkiln.formats import huffman
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.schemas.dialects import dialect

SCHEMA = dialect("circle").schema
TREE = "1 0 00000111 1 0 11111111 0 00000010"  # 7 is 0, 255 is 10, and 2 is 11


def packed(tree, codes):
    tree, codes = tree.replace(" ", ""), codes.replace(" ", "")
    return struct.pack("<2Q", len(tree), len(codes)) + np.packbits([bit == "1" for bit in tree + codes]).tobytes()


def coded(values):
    heap = [(count, f"0{value:08b}", {value: ""}) for value, count in Counter(values).items()]
    heapq.heapify(heap)
    while len(heap) > 1:
        pair = heapq.heappop(heap), heapq.heappop(heap)
        codes = {value: f"{bit}{code}" for bit, side in enumerate(pair) for value, code in side[2].items()}
        heapq.heappush(heap, (pair[0][0] + pair[1][0], f"1{pair[0][1]}{pair[1][1]}", codes))
    return packed(heap[0][1], "".join(map(heap[0][2].get, values)))


def convolution(data=None, **fields):
    """A model, and its file with coded weights."""
    inputs = [
        i8(1, 5, 5, 8, scale=0.1),
        weights(i8(16, 3, 3, 8, scale=0.01, span=(-5, 5))),
        weights(i32(16, scale=0.001, span=(-9, 9))),
    ]
    model = single_op("CONV_2D", inputs, i8(scale=0.1), padding="SAME", stride_h=1, stride_w=1)
    root = reader.read(np.frombuffer(formats.serialize(model, "circle"), np.uint8), SCHEMA)
    tensor = root["subgraphs"][0]["tensors"][1]
    tensor.update(compression_type="HUFFMAN", **fields)
    root["buffers"][tensor["buffer"]]["data"] = np.frombuffer(data or coded(inputs[1].data.tolist()), np.uint8)
    return model, bytes(writer.write(root, SCHEMA))


def test_the_layout():
    contents = bytes.fromhex("1d00000000000000 0600000000000000 81eff01380")
    assert contents == packed(TREE, "0 11 10 0")
    assert huffman.decode(contents, 4).tolist() == [7, 2, 255, 7]


@pytest.mark.parametrize("kinds", [1, 2, 3, 5, 8, 100, 256])
def test_any_number_of_values_and_any_alignment(kinds):
    rng = np.random.default_rng(kinds)
    for extra in (*range(9), 3000):
        values = [*range(kinds), *(rng.geometric(0.2, extra) % kinds).tolist()]
        assert huffman.decode(coded(values), len(values)).tolist() == values


def test_it_runs_compiled_and_is_saved_coded(tmp_path):
    model, contents = convolution()
    inputs, loaded = random_inputs(model, np.random.default_rng(0)), pickle.loads(pickle.dumps(nnkiln.load(contents)))
    (expected,) = run_litert(model, inputs)
    assert_matches(nnkiln.compile(contents, strict=True).run(*inputs)[0], expected)
    for name in ("m.circle", "m.tflite"):
        nnkiln.save(loaded, tmp_path / name)
    assert coded(model.subgraphs[0].tensors[1].data.tolist()) in (tmp_path / "m.circle").read_bytes()
    assert_matches(nnkiln.compile(tmp_path / "m.circle", "reference").run(*inputs)[0], expected)
    assert_matches(run_litert((tmp_path / "m.tflite").read_bytes(), inputs)[0], expected)


@pytest.mark.parametrize(
    ("data", "shape", "message"),
    [
        (b"\1", [4], "codes are cut short"),
        (packed(TREE, "0 11 10 0")[:-1], [4], "codes are cut short"),
        (packed(TREE, "0 11 10 1"), [3], "last Huffman code is cut short"),
        (packed(TREE, "0 11 10 0"), [5], "give 4 values, but its shape needs 5"),
        (packed(TREE[:-1], "0"), [1], "tree is cut short"),
        (packed(TREE + "0", "0"), [1], "tree is damaged"),
        (packed("1" * 2000, "0"), [1], "tree is damaged"),
        (packed("1" * 3000, "0"), [1], "more than 256 values"),
        (packed("0 00000001", "0"), [1], "just one value"),
        (packed("0 00000001", ""), [1 << 16, 1 << 17], "past the limit"),
        (packed("0 00000001", ""), [-2, -2], "shape is impossible"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, shape, message):
    with pytest.raises(nnkiln.ModelError, match=message):
        nnkiln.load(convolution(data, shape=shape)[1])
