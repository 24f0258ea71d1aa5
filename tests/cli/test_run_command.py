import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flatbuffers.flexbuffers import Dumps
from support import const, corpus
from support.graphs import add_model, constant, described, with_main

import nnkiln
from nnkiln.formats.metadata import METADATA_KEY, VALUE_LABELS
from nnkiln.graph import DType, Model, Operator, Quantization, Signature, Subgraph, Tensor


def echo(shape, dtype=DType.FLOAT32, quantization=None, name="x"):
    """A model whose output is its input."""
    return Model((Subgraph((Tensor(name, dtype, shape, quantization),), (), (0,), (0,)),))


def npy(values, dtype=np.float32):
    np.save("x.npy", np.array(values, dtype))
    return "x.npy"


def labels(text):
    Path("labels.txt").write_text(text, "utf-8")
    return "--labels=labels.txt"


@pytest.mark.slow
def test_the_example_as_a_process(examples):
    words = ["run", "digits_int8.tflite", "digit.png", "--labels", "labels.txt"]
    done = subprocess.run([sys.executable, "-m", "nnkiln", *words], cwd=examples, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert done.returncode == 0 and len(lines) == 5 and lines[0].endswith("seven (class 7)")
    assert "resized from 64x64 to 8x8" in done.stderr and "fell back" not in done.stderr


@pytest.mark.slow
def test_the_main_job(command):
    inputs = corpus.shared("models/inputs")
    model = corpus.path("mobilenet_v2_224_int8")
    outcome = command("run", model, inputs / "hopper.jpg", "--labels", inputs / "imagenet_labels.txt")
    assert "military uniform" in outcome.out.splitlines()[0]
    assert "metadata" in outcome.err and "fell back" not in outcome.err


def test_scores_are_dequantised_and_ties_keep_their_order(command):
    model = echo((1, 3), DType.INT8, Quantization.of(0.25, -2))
    outcome = command("run", model, npy([[0, 2, 0]], np.int8), labels("a\nb\nc"), "--top", 2)
    assert (outcome.out, outcome.err) == ("  1.000  b (class 1)\n  0.500  a (class 0)\n", "")


def test_embedded_labels_are_used_unless_others_are_given(command):
    model = described(add_model(), labels=b"a\nb\nc")
    assert command("run", model, npy([[9, 0, 0]])).out.startswith(" 10.000  a (class 0)")
    assert command("run", model, "x.npy", labels("d\ne\nf")).out.startswith(" 10.000  d (class 0)")


@pytest.mark.parametrize(
    ("model", "note"),
    [
        (described(add_model(), labels=b"a"), "labels.txt: not used, as it has 1 label"),
        (add_model(metadata={METADATA_KEY: b"junk"}), "cannot be read"),
    ],
)
def test_faulty_metadata_costs_only_a_note(command, model, note):
    outcome = command("run", model, npy([[0, 0, 0]]))
    assert note in outcome.err and "[[1. 2. 3.]]" in outcome.out


def test_batches_maps_and_class_numbers(command):
    (batch,) = command("run", echo((2, 2)), npy([[1, 0], [0, 1]]), "--top=1", "--json").json["outputs"]
    assert [[entry["index"] for entry in item] for item in batch["top"]] == [[0], [1]]
    shares = command("run", echo((1, 4, 2)), npy([[[0, 1]] * 3 + [[1, 0]]]), labels("sky\nsea")).out
    assert "75.0% of the map  sea" in shares and "25.0% of the map  sky" in shares
    detector = described(echo((1, 3)), labels=b"cat\ndog", kind=VALUE_LABELS)
    assert "dog, cat, ?" in command("run", detector, npy([[1, 0, 7]])).out


@pytest.mark.parametrize("text", ["0  person\n2  car", "???\nperson\nbicycle\ncar", "1: person\n2: bicycle\n3: car"])
def test_a_detectors_class_numbers_take_labels_without_metadata(command, text):
    boxes, scores, anchors = Tensor("b", DType.FLOAT32, (1, 1, 4)), [[[0, 0, 0, 0.9]]], [[0.5, 0.5, 0.2, 0.2]]
    found = [Tensor(name, DType.FLOAT32, ()) for name in ("boxes", "classes", "scores", "count")]
    settings = {"max_detections": 1, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.5}
    settings |= {f"{axis}_scale": 1.0 for axis in "xyhw"}
    detect = Operator("CUSTOM:TFLite_Detection_PostProcess", (0, 1, 2), (3, 4, 5, 6), {}, bytes(Dumps(settings)))
    tensors = (boxes, const(np.float32(scores)), const(np.float32(anchors)), *found)
    model = Model((Subgraph(tensors, (detect,), (0,), (3, 4, 5, 6)),))
    words = "run", model, npy(np.zeros((1, 1, 4))), "--backend=reference", "--json"
    assert [output["names"] for output in command(*words, labels(text)).json["outputs"]] == [[], ["car"], [], []]
    assert "the model has 3 classes" in command(*words, labels(text + "\nbus\nvan"), status=1).err


def test_an_ultralytics_classifier_has_its_names(command):
    about = b'{"stride": 1, "task": "classify", "names": {"0": "cat", "1": "dog"}}'
    assert "dog" in command("run", replace(echo((1, 2)), files={"metadata.json": about}), npy([[0, 1]]), "--top=1").out


def test_mean_and_std_and_json_without_nan(command):
    result = command("run", echo((3,)), npy([3, np.inf, np.nan]), "--mean", 1, "--std", 4, "--json").json
    assert result["outputs"][0]["values"] == [0.5, "inf", "nan"]
    assert "(x - 1) / 4" in result["notes"][0]


def test_raw_outputs_are_written(command):
    model = echo((2,), DType.INT8, Quantization.of(0.5), name="scope/file")
    command("run", model, npy([3, 4], np.int8), "-o", "Y.NPY")
    assert np.load("Y.NPY").tolist() == [3, 4] and np.load("Y.NPY").dtype == np.int8
    command("run", model, "x.npy", "-o", "y.npz")
    assert np.load("y.npz")["scope/file"].tolist() == [3, 4]
    command("run", echo((2,), DType.STRING, name="../up"), npy(["a", "bc"], str), "-o", "y.npz")
    assert np.load("y.npz")["output_0"].tolist() == [b"a", b"bc"]


def test_a_signature_chooses_the_subgraph_and_the_names(command):
    tensors = tuple(Tensor(name, DType.FLOAT32, (1,)) for name in "pqr")
    subtraction = Subgraph(tensors, (Operator("SUB", (0, 1), (2,)),), (0, 1), (2, 0))
    signature = Signature("minus", 1, {"right": 1, "left": 0}, {"again": 0, "difference": 2})
    model = Model((*add_model().subgraphs, subtraction), (signature,))
    np.savez("both.npz", left=[5], right=[3])
    outputs = command("run", model, "both.npz", "--signature", "minus", "--json").json["outputs"]
    assert {output["name"]: output["values"] for output in outputs} == {"difference": [2], "again": [5]}
    assert "it has 'minus'" in command("run", model, "both.npz", "--signature", "plus", status=1).err


@pytest.mark.filterwarnings("error")
def test_falling_back_is_said_or_refused(command):
    tensors = (Tensor("x", DType.INT32, (300,)), Tensor("y", DType.INT32, (1,)))
    model = Model((Subgraph(tensors, (Operator("SEGMENT_SUM", (0, 0), (1,)),), (0,), (1,)),))
    assert "1 of 1 operators fell back" in command("run", model, npy([0] * 300, np.int32)).err
    assert command("run", model, "x.npy", "--backend", "reference").err == ""
    assert "SEGMENT_SUM" in command("run", model, "x.npy", "--strict", status=1).err


def test_text_from_files_stays_text(command):
    hostile = "[red]\x1b]0;x\x07\u202e"
    spelled_out = r"[red]\x1b]0;x\x07\u202e"
    assert spelled_out in command("run", echo((1, 1)), npy([[1]]), labels(hostile)).out
    assert command("inspect", replace(echo((1,), name=hostile), description=hostile)).out.count(spelled_out) == 3
    unknown = with_main(add_model(), operators=(Operator(f"CUSTOM:{hostile}", (0,), (2,)),))
    assert "می\u200cرود\xa0" in command("run", echo((1, 1)), "x.npy", labels("می\u200cرود\xa0!")).out
    assert "\x1b" not in command("run", unknown, "x.npy", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.tflite", "x.npy"], "cannot load 'gone.tflite': No such file"),
        (["x.npy", "x.npy"], "it is a NumPy array"),
        ([add_model()], "0 input file(s) given"),
        ([add_model(), "x.npy", "--labels", "gone.txt"], "cannot use 'gone.txt' as labels: No such file"),
        ([add_model(), "x.npy", "-o", "y.txt"], "suffix must be .npy or .npz"),
        ([add_model(), "x.npy", "-o", "gone/y.npy"], "cannot write 'gone/y.npy'"),
        ([with_main(add_model(), outputs=(2, 0)), "x.npy", "-o", "y.npy"], "2 outputs"),
    ],
)
def test_refused_input_gives_one_message_and_status_1(command, arguments, message):
    npy([[1, 2, 3]])
    outcome = command("run", *arguments, status=1)
    assert outcome.out == "" and outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
    assert message in outcome.err


def test_a_path_that_the_system_refuses_is_named(command):
    path = "a=" + "x" * 300
    assert repr(path) in command("run", add_model(), path, status=1).err


def test_all_unsupported_operators_are_listed_before_any_input_is_read(command):
    tensors = (constant("c", DType.FLOAT32, 1), *(Tensor(name, DType.FLOAT32, ()) for name in "ab"))
    operators = Operator("BUILTIN_300", (0,), (1,)), Operator("CUSTOM:Mine", (1,), (2,))
    message = command("run", Model((Subgraph(tensors, operators, (), (2,)),)), "gone.npy", status=1).err
    assert "BUILTIN_300" in message and "Mine" in message


@pytest.mark.parametrize("words", ["", "walk", "run", "run m --threads 0", "run m --mean a", "run m --backend npu"])
def test_bad_usage_gives_status_2(command, words):
    command(*words.split(), status=2)


def test_version(command):
    assert command("--version").out == f"nnkiln {nnkiln.__version__}\n"
