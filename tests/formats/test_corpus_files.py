"""Real models, written by many converters over many years."""

import numpy as np
import pytest
from support import corpus
from support.graphs import plain
from support.oracle import litert_interpreter, run_litert

from nnkiln import formats
from nnkiln.formats.metadata import read_metadata
from nnkiln.tools.bench.samples import sample_inputs

CIRCLE_SAMPLES = sorted(path.stem for path in corpus.CIRCLE.glob("*.circle"))
LITERT_REFUSES = {"person_detect_int8", "refuse_edgetpu"}
RUN_IN_LITERT = [
    name for name, entry in corpus.MANIFEST.items() if entry["file"].endswith(".tflite") and name not in LITERT_REFUSES
]


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.cases([*corpus.MANIFEST, *CIRCLE_SAMPLES]))
def test_the_graph_survives_its_own_format_and_circle(name):
    path = corpus.path(name)
    original = formats.load(path)
    through_circle = formats.load(formats.serialize(original, "circle"))
    assert plain(formats.load(formats.serialize(through_circle, path.suffix[1:]))) == plain(original)


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.cases(RUN_IN_LITERT))
def test_litert_gives_equal_outputs_on_the_rewritten_file(name):
    original = corpus.path(name).read_bytes()
    model = formats.load(original)
    main = model.subgraphs[0]
    inputs = sample_inputs(main.tensors[index] for index in main.inputs)
    outputs = run_litert(model, inputs, "AUTO")
    for ours, theirs in zip(outputs, run_litert(original, inputs, "AUTO"), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_harmless_wrong_field_is_mended_so_that_litert_takes_the_file():
    contents = formats.serialize(formats.load(corpus.path("person_detect_int8")))
    for answer in corpus.MANIFEST["person_detect_int8"]["known_answers"]:
        corpus.assert_known_answer(answer, run_litert(contents, [corpus.known_input(answer, np.int8)]))


def test_sparse_weights_decode_as_litert_densifies_them():
    path = corpus.path("face_detect_sparse_f16")
    main = formats.load(path).subgraphs[0]
    interpreter = litert_interpreter(path.read_bytes(), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    interpreter.invoke()
    densified = [operator for operator in main.operators if operator.name == "DENSIFY"]
    assert densified
    for operator in densified:
        np.testing.assert_array_equal(main.tensors[operator.inputs[0]].value, interpreter.get_tensor(*operator.outputs))


def test_metadata_of_a_detector():
    model = formats.load(corpus.path("ssd_mobilenet_v1_uint8"))
    metadata = read_metadata(model)
    (image,), (_, classes, _, _) = metadata.inputs.values(), metadata.outputs.values()
    assert (metadata.about["name"], image.mean, image.std) == ("Coco SSD MobileNetV1", (127.5,), (127.5,))
    assert model.files[classes.value_labels].startswith(b"person\nbicycle\n")
