"""The corpus of real models, which lies beside the repository in `../shared`. Tests skip where it is absent."""

import json
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
MODELS = SHARED / "models"
CIRCLE = SHARED / "circle"

_ABSENT = "the model corpus is not in ../shared"
needs_corpus = pytest.mark.skipif(not MODELS.is_dir(), reason=_ABSENT)

_entries = json.loads((MODELS / "manifest.json").read_text()) if MODELS.is_dir() else []
MANIFEST = {Path(entry["file"]).stem: entry for entry in _entries}


def shared(relative):
    """A path in the corpus; skips the calling test if there is no corpus."""
    if not MODELS.is_dir():
        pytest.skip(_ABSENT)
    return SHARED / relative


def path(name):
    """The file of a model such as "tiny_kws_int8" or "llama_block"."""
    return shared(f"models/{MANIFEST[name]['file']}" if name in MANIFEST else f"circle/{name}.circle")


def cases(names):
    """`names` as parameters, or one case that skips if there is no corpus."""
    return list(names) if MODELS.is_dir() else [pytest.param(None, marks=needs_corpus)]


def known_input(answer, dtype):
    return (np.load(MODELS / answer["input"]).astype(np.float64) * answer["mul"] + answer["add"]).astype(dtype)


def assert_known_answer(answer, outputs):
    values = outputs[answer["output"]][tuple(answer.get("at", ()))].reshape(-1)[: answer.get("first")]
    if answer["check"] == "argmax":
        assert values.argmax() == answer["expect"]
    elif answer["check"] == "in_top":
        assert answer["expect"] in np.argsort(values, kind="stable")[-answer["k"] :]
    else:
        np.testing.assert_allclose(values, answer["expect"], rtol=0, atol=answer["atol"])
