import dataclasses

import pytest
from support.graphs import add_model, described

from nnkiln.formats.metadata import METADATA_KEY, TensorMetadata, read_metadata
from nnkiln.graph import ModelError


def test_scaling_and_labels_are_found_by_tensor():
    metadata = read_metadata(described(add_model(), mean=[1, 2, 3], std=[0.5], labels=b"a\nb\nc\n"))
    assert metadata.about == {"name": "Sample"}
    assert metadata.inputs == {0: TensorMetadata(mean=(1, 2, 3), std=(0.5,))}
    assert metadata.outputs == {2: TensorMetadata(axis_labels="labels.txt")}


def test_labels_whose_file_was_stripped_count_as_none():
    model = dataclasses.replace(described(add_model(), labels=b"a"), files={})
    assert read_metadata(model).outputs[2].axis_labels == ""


def test_a_model_without_metadata_has_empty_metadata():
    metadata = read_metadata(add_model())
    assert not (metadata.about or metadata.inputs or metadata.outputs)


@pytest.mark.parametrize("length", [0, 7, 40])
def test_damaged_metadata_is_named(length):
    entry = described(add_model()).metadata[METADATA_KEY][:length]
    with pytest.raises(ModelError, match="TFLITE_METADATA cannot be read"):
        read_metadata(add_model(metadata={METADATA_KEY: entry}))
