import zipfile

import numpy as np
import pytest
from support import f32, single_op
from support.bundles import HUGGING_FACE, MODEL, SETTINGS, WEIGHTS, litertlm, task
from support.graphs import add_model

import nnkiln
from nnkiln import ModelError, UnsupportedError
from nnkiln.formats import serialize
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.loading import find
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import mapping
from nnkiln.litert import Interpreter

ADD, NEGATE = add_model(), single_op("NEG", [f32(1, 3)], f32())
X = np.array([[10, 20, 30]], np.float32)
BUNDLES = {
    "litertlm": litertlm((SETTINGS, b""), (MODEL, NEGATE, "embedder"), (MODEL, ADD, "prefill_decode")),
    "task": task({"METADATA": b"", "TF_LITE_EMBEDDER": NEGATE, "TF_LITE_PREFILL_DECODE": ADD}),
}


def result(source):
    return nnkiln.compile(source).run(X)[0].tolist()


@pytest.mark.parametrize("kind", BUNDLES)
def test_a_bundle_stands_for_its_decoder_and_a_path_goes_on_to_any_other_model(kind, tmp_path):
    (path := tmp_path / "named anyhow").write_bytes(BUNDLES[kind])
    assert result(path) == result(BUNDLES[kind]) == result(path / "prefill_decode") == [[11, 22, 33]]
    assert result(path / "embedder") == [[-10, -20, -30]]
    assert Interpreter(str(path / "embedder"))._get_ops_details()[0]["op_name"] == "NEG"
    with pytest.raises(ModelError, match=r"no part 'vision'; put a slash .* path: embedder, prefill_decode"):
        nnkiln.load(path / "vision")
    with pytest.raises(ModelError, match="its part 'metadata' is no model"):
        nnkiln.load(path / "metadata")


@pytest.mark.parametrize("kind", BUNDLES)
def test_weights_are_views_of_the_mapped_file(kind, tmp_path, monkeypatch):
    weights = nnkiln.load(BUNDLES[kind]).subgraphs[0].tensors[1].data
    assert np.shares_memory(weights, np.frombuffer(BUNDLES[kind], np.uint8))
    monkeypatch.setattr(mapping, "FEWEST_BYTES", 0)
    (path := tmp_path / "bundle").write_bytes(BUNDLES[kind])
    with path.open("rb") as stream:
        can_map = mapping.mapped(stream.fileno(), len(BUNDLES[kind])) is not None
    assert bool(mapping._file_of(nnkiln.load(path).subgraphs[0].tensors[1].data)) == can_map


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("name", ["a.tflite", "ab.tflite", "abc.tflite", "abcd.tflite"])
def test_a_tasks_only_model_runs_however_it_is_packed_and_aligned(name, compression):
    assert result(task({name: ADD, "labels.txt": b"", "__MACOSX/._a.tflite": b""}, compression)) == [[11, 22, 33]]


def test_a_task_of_several_models_asks_for_one_also_from_a_task_within(tmp_path):
    (path := tmp_path / "gestures.task").write_bytes(task({"a.tflite": ADD, "hand.task": task({"b.tflite": NEGATE})}))
    with pytest.raises(ModelError, match=r"a bundle of 2 models; .* path: a\.tflite, hand\.task/b\.tflite"):
        nnkiln.load(path)
    assert result(path / "hand.task/b.tflite") == [[-10, -20, -30]]


def test_a_section_without_a_name_is_the_decoder_and_twins_are_numbered():
    contents = litertlm((MODEL, ADD), (MODEL, NEGATE), (42, b"new"))
    assert list(find(contents)[0].parts) == ["prefill_decode", "prefill_decode_2", "section_of_type_42"]
    assert result(contents) == [[11, 22, 33]]


def test_external_weights_come_from_the_models_own_section():
    schema = dialect("tflite").schema
    root = reader.read(np.frombuffer(serialize(ADD), np.uint8), schema)
    root["subgraphs"][0]["tensors"][1].update(buffer=0, external_buffer=7)
    root["external_buffers"] = [{"id": 7, "group": 0, "offset": 4, "length": 12}]
    root["external_buffer_groups"] = [{"name": "../weights"}]
    model, weights = bytes(writer.write(root, schema)), np.array([0, 7, 8, 9], np.float32).tobytes()
    others = (MODEL, model, "prefill_decode"), (WEIGHTS, bytes(16), "embedder")
    assert result(litertlm(*others, (WEIGHTS, weights, "prefill_decode"))) == [[17, 28, 39]]
    with pytest.raises(ModelError, match="no part 'prefill_decode_weights'"):
        nnkiln.load(litertlm(*others))
    with pytest.raises(ModelError, match="truncated"):
        nnkiln.load(litertlm(*others, (WEIGHTS, weights[:-1], "prefill_decode")))


def test_a_damaged_part_fails_only_when_it_is_used():
    assert result(litertlm((MODEL, ADD), (HUGGING_FACE, bytes(100)))[:-50]) == [[11, 22, 33]]


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (b"LITERTLM", ModelError, "its header reaches past its 8 bytes"),
        (BUNDLES["litertlm"][:100], ModelError, "its header reaches past"),
        (BUNDLES["litertlm"][:-1], ModelError, "its part 'prefill_decode' is truncated"),
        (BUNDLES["task"][:-30], ModelError, "zip archive is truncated"),
        (litertlm((MODEL, ADD), version=2), UnsupportedError, r"version 2\.7"),
        (litertlm((SETTINGS, b"")), ModelError, "holds no model, only metadata"),
        (
            litertlm((MODEL, b"for a GPU only", "artisan_text_decoder")),
            ModelError,
            "'artisan_text_decoder' is no TFLite",
        ),
        (task({f"{n}.tflite": b"" for n in range(1001)}), ModelError, "more parts than the limit of 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(contents, error, message):
    with pytest.raises(error, match=message):
        nnkiln.load(contents)


def test_a_path_cannot_go_on_into_a_plain_model(tmp_path):
    nnkiln.save(ADD, tmp_path / "m.tflite")
    with pytest.raises(ModelError, match=r"m\.tflite' is neither a folder nor a bundle"):
        nnkiln.load(tmp_path / "m.tflite/embedder")
