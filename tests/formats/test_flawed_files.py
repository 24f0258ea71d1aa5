"""Files that are stale, cut or partly broken. What LiteRT runs gives its result, and the rest fails when asked for."""

import io
import json
import pickle
import re
import zipfile

import numpy as np
import pytest
from support import f32, model_of, run_litert
from support.flow import floats, graph, ints

import nnkiln
from nnkiln.cli import main
from nnkiln.formats import serialize
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import Signature
from nnkiln.litert import Interpreter

SCHEMA = dialect("tflite").schema
X, ADDEND, SUM, FACTOR, PRODUCT, SHAPE, Y = range(7)
INPUT = np.full((2, 3), 100, np.float32)
RESULT = [[1010, 1020], [1030, 1010], [1020, 1030]]


def tables(contents):
    return reader.read(np.frombuffer(contents, np.uint8), SCHEMA)


class File:
    """y = reshape((x + [1, 2, 3]) × 10) under the signature "main", and a negation under "other"."""

    def __init__(self):
        def build(g, x):
            product = g.apply("MUL", g.apply("ADD", x, floats(g, [1, 2, 3])), floats(g, [10]))
            return g.apply("RESHAPE", product, ints(g, [3, 2]))

        signatures = Signature("main", 0, {"x": X}, {"y": Y}), Signature("other", 1, {"x": 0}, {"y": 1})
        negation = graph([f32(2)], lambda g, x: g.apply("NEG", x))
        self.root = tables(serialize(model_of(graph([f32(2, 3)], build), negation, signatures=signatures)))
        self.graph, self.other = self.root["subgraphs"]
        self.tensors, self.operators, self.tail = self.graph["tensors"], self.graph["operators"], b""

    def add(self, table, field, *items):
        table[field] = [*table[field], *items]

    def append_zip(self, damage=lambda contents: contents, comment=b""):
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            archive.writestr("labels.txt", "cat\ndog")
            archive.writestr("notes.txt", "sound")
            archive.comment = comment
        self.tail = damage(stream.getvalue())


def edited(change):
    change(file := File())
    return bytes(writer.write(file.root, SCHEMA)) + file.tail


def without_shape(file):
    file.tensors[SHAPE].update(buffer=0, shape=[])
    file.operators[2].update(builtin_options=("ReshapeOptions", {"new_shape": [3, 2]}))


def written_twice(file):
    file.add(file.graph, "operators", file.operators[2])


def unused_buffer(file):
    file.add(file.root, "buffers", {"offset": 1 << 40, "size": 9})


MENDED = {
    "a shape operand without data": without_shape,
    "a tensor written twice": written_twice,
    "an unused buffer past the end": unused_buffer,
    "a stray offset beside data": lambda f: f.root["buffers"][1].update(offset=1 << 40, size=12),
    "a builtin's stray custom options": lambda f: f.operators[0].update(large_custom_options_offset=1 << 40),
    "missing intermediates": lambda f: f.operators[0].update(intermediates=[99]),
    "a stale shape": lambda f: f.tensors[SUM].update(shape=[1 << 30, 300]),
    "an odd shape signature": lambda f: f.tensors[SUM].update(shape_signature=[-2, 3]),
    "a stray one-byte code": lambda f: f.root["operator_codes"][1].update(deprecated_builtin_code=-5),
    "a signature of an inner tensor": lambda f: f.root["signature_defs"][0]["outputs"][0].update(tensor_index=SUM),
    "a signature of no tensor": lambda f: f.root["signature_defs"][0]["inputs"][0].update(tensor_index=40),
    "a signature of no subgraph": lambda f: f.root["signature_defs"][0].update(subgraph_index=40),
}
DAMAGED = {
    "subgraph 1, NEG .* read before": lambda f: f.other["operators"][0].update(inputs=[1]),
    "subgraph 1, NEG .* no tensor 11": lambda f: f.other["operators"][0].update(inputs=[11]),
    "entry 'm' cannot be read: .* buffer 99": lambda f: f.root.update(metadata=[{"name": "m", "buffer": 99}]),
    "'labels.txt' cannot be read": lambda f: f.append_zip(lambda z: z.replace(b"cat", b"bat")),
    "embedded files cannot be read": lambda f: f.append_zip(lambda z: z.replace(b"PK\1\2", b"PK\0\0")),
    "a BlockwiseQuantization that says nothing": lambda f: f.tensors[SUM].update(
        quantization={"scale": [1], "zero_point": [0], "details": ("BlockwiseQuantization", {})}
    ),
    "a CustomQuantization that says nothing": lambda f: f.tensors[SUM].update(
        quantization={"details": ("CustomQuantization", {})}
    ),
}


@pytest.mark.parametrize("case", MENDED | DAMAGED)
def test_what_litert_runs_gives_its_result(case):
    contents = edited((MENDED | DAMAGED)[case])
    assert run_litert(contents, [INPUT])[0].tolist() == RESULT
    network = nnkiln.compile(contents, "reference")
    assert pickle.loads(pickle.dumps(network)).run(INPUT)[0].tolist() == RESULT
    interpreter = Interpreter(model_content=contents)
    interpreter.allocate_tensors()
    interpreter.set_tensor(X, INPUT)
    interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist() == RESULT


@pytest.mark.parametrize("case", MENDED)
def test_a_mended_file_is_saved_with_its_result_and_its_signatures(case, tmp_path):
    model = nnkiln.load(edited(MENDED[case]))
    nnkiln.save(model, path := tmp_path / "saved.tflite")
    assert run_litert(path.read_bytes(), [INPUT])[0].tolist() == RESULT
    assert nnkiln.load(path).signatures == model.signatures


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named_by_inspect_and_never_saved_away(message, tmp_path, capsys):
    (path := tmp_path / "model.tflite").write_bytes(contents := edited(DAMAGED[message]))
    with pytest.raises(nnkiln.ModelError, match=f"without loss.*{message}"):
        nnkiln.save(nnkiln.load(path), path)
    assert path.read_bytes() == contents
    np.save(tmp_path / "x.npy", INPUT)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(path), "--backend=reference", "--against=litert", "--tolerance=1e-6"])
    capsys.readouterr()
    for command in (["inspect", path], ["run", path, tmp_path / "x.npy"]):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, command), "--json"])
        assert any(re.search(message, note) for note in json.loads(capsys.readouterr().out)["notes"])


@pytest.mark.parametrize(
    ("case", "key", "message"),
    [
        ("a signature of an inner tensor", "main", "'main' is stale: 'y' is tensor 2, which is no output"),
        ("a signature of no tensor", "main", "'x' is tensor 40, which is no input"),
        ("a signature of no subgraph", "main", "subgraph 40, which is missing"),
        ("subgraph 1, NEG .* no tensor 11", "other", "subgraph 1, NEG .* no tensor 11"),
    ],
)
def test_a_signature_fails_only_when_it_is_asked_for(case, key, message):
    contents = edited((MENDED | DAMAGED)[case])
    network, interpreter = nnkiln.compile(contents, "reference"), Interpreter(model_content=contents)
    assert list(interpreter.get_signature_list()) == ["main", "other"]
    for ask in (network.signature, interpreter.get_signature_runner):
        with pytest.raises(ValueError, match=message):
            ask(key)
        ask("other" if key == "main" else "main")


def test_a_signature_runs_beside_a_broken_main_subgraph():
    contents = edited(lambda f: f.tensors[ADDEND].update(buffer=0))
    assert nnkiln.compile(contents, "reference", signature="other").run([1, 2])[0].tolist() == [-1, -2]
    with pytest.raises(nnkiln.ModelError, match=r"tensor 1 .* read before"):
        nnkiln.compile(contents, "reference")


def test_a_subgraph_that_calls_a_broken_one_is_broken():
    def change(file):
        file.add(file.root, "operator_codes", {"builtin_code": 129})
        call = {"opcode_index": 4, "builtin_options": ("CallOnceOptions", {"init_subgraph_index": 1})}
        file.add(file.graph, "operators", call)
        file.other["operators"][0].update(inputs=[11])

    with pytest.raises(nnkiln.ModelError, match="subgraph 1, NEG"):
        nnkiln.load(edited(change))


def test_a_damaged_entry_fails_only_when_it_is_asked_for():
    files = nnkiln.load(edited(DAMAGED["'labels.txt' cannot be read"])).files
    assert (sorted(files), files["notes.txt"], files.get("absent")) == (["labels.txt", "notes.txt"], b"sound", None)
    unlisted = nnkiln.load(edited(DAMAGED["embedded files cannot be read"])).files
    metadata = nnkiln.load(edited(DAMAGED["entry 'm' cannot be read: .* buffer 99"])).metadata
    for ask in (lambda: files.get("labels.txt"), lambda: dict(files), lambda: list(unlisted), lambda: metadata["m"]):
        with pytest.raises(nnkiln.ModelError, match="cannot be read"):
            ask()


@pytest.mark.parametrize("field", ["buffers", "metadata", "signature_defs", "subgraphs", "operator_codes"])
def test_an_unused_table_may_be_garbage(field):
    contents = bytearray(edited(lambda f: f.add(f.root, field, {})))
    walk = reader._Reader(np.frombuffer(contents, np.uint8), SCHEMA, ())
    root = walk.follow(0)
    vtable = root - int.from_bytes(contents[root : root + 4], "little", signed=True)
    vector = walk.follow(root + next(at for f, at, _ in walk.layout(vtable, "Model")[1] if f.name == field))
    last = vector + 4 * len(tables(contents)[field])
    contents[last : last + 4] = b"\xf0\xff\xff\x7f"
    assert nnkiln.compile(contents, "reference").run(INPUT)[0].tolist() == RESULT


def test_a_tensor_that_nothing_uses_may_be_broken():
    model = nnkiln.load(edited(lambda f: f.add(f.graph, "tensors", f.tensors[ADDEND] | {"shape": [99]})))
    assert nnkiln.compile(model, "reference").run(INPUT)[0].tolist() == RESULT
    with pytest.raises(nnkiln.ModelError, match=r"without loss.*nothing uses that tensor"):
        serialize(model)


@pytest.mark.parametrize(("inner", "expected"), [(SUM, 1000), (PRODUCT, 100)])
def test_a_graph_that_is_cut_at_an_inner_tensor_starts_there(inner, expected, backend):
    contents = edited(lambda f: f.graph.update(inputs=[inner]))
    assert nnkiln.compile(contents, backend).run(INPUT)[0].tolist() == [[expected] * 2] * 3


def test_a_cut_that_leaves_a_needed_tensor_without_a_value_is_refused():
    def change(file):
        file.graph.update(inputs=[SUM])
        file.operators[1].update(inputs=[SUM, X])

    with pytest.raises(nnkiln.ModelError, match=r"MUL .* tensor 0 .* read before"):
        nnkiln.compile(edited(change))


@pytest.mark.parametrize("outputs", [[Y], [SUM, Y]])
def test_an_inner_input_that_can_still_be_computed_is_as_in_litert(outputs, backend):
    contents, inputs = edited(lambda f: f.graph.update(inputs=[X, SUM], outputs=outputs)), [INPUT, -INPUT]
    results = nnkiln.compile(contents, backend).run(*inputs)
    assert [y.tolist() for y in results] == [y.tolist() for y in run_litert(contents, inputs)]
    assert results[-1].tolist() == RESULT


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.graph.update(inputs=[X, X]),
        lambda f: f.graph.update(operators=f.operators[::-1]),
        lambda f: f.tensors[SHAPE].update(buffer=0),
    ],
    ids=["an input twice", "operators out of order", "only the output tells the shape"],
)
def test_wiring_with_one_reading_is_mended(change):
    assert nnkiln.compile(edited(change), "reference").run(INPUT)[0].tolist() == RESULT


def test_metadata_that_counts_operators_is_not_saved_with_a_mended_graph():
    def change(file):
        file.graph.update(inputs=[SUM])
        file.root.update(metadata=[{"name": "ONE_op_table", "buffer": 1}])

    with pytest.raises(nnkiln.ModelError, match="'ONE_op_table' describes the graph before"):
        serialize(nnkiln.load(edited(change)))


def test_a_zip_with_a_comment_is_found():
    assert nnkiln.load(edited(lambda f: f.append_zip(comment=b"by hand"))).files["notes.txt"] == b"sound"


def test_fields_that_nothing_computes_with_are_saved():
    def change(file):
        file.root.update(metadata_buffer=[1])
        file.graph.update(debug_metadata_index=0)
        file.operators[1].update(debug_metadata_index=7, mutating_variable_inputs=[True, False])

    model = nnkiln.load(edited(change))
    root = tables(serialize(model))
    operator = root["subgraphs"][0]["operators"][1]
    assert (operator["debug_metadata_index"], operator["mutating_variable_inputs"]) == (7, (True, False))
    assert root["subgraphs"][0]["debug_metadata_index"] == 0
    assert root["buffers"][root["metadata_buffer"][0]]["data"].view(np.float32).tolist() == [1, 2, 3]


def test_a_packages_configuration_is_saved_again(tmp_path):
    nnkiln.save(nnkiln.load(edited(id)), package := tmp_path / "a.nnpackage")
    manifest = json.loads((package / "metadata/MANIFEST").read_text())
    (package / "metadata/MANIFEST").write_text(json.dumps(manifest | {"configs": ["run.cfg", "gone.cfg", "../x"]}))
    (package / "metadata/run.cfg").write_text("BACKENDS=cpu")
    nnkiln.save(nnkiln.load(package), tmp_path / "b.zip")
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert json.loads(archive.read("b/metadata/MANIFEST"))["configs"] == ["run.cfg"]
        assert archive.read("b/metadata/run.cfg") == b"BACKENDS=cpu"
