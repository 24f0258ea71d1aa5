"""The models to time, and the check that a contender must pass on each before its time counts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from make_models import CONVERTERS

import nnkiln
from nnkiln.graph import Array, Model, Tensor
from nnkiln.runtime import engine_of
from nnkiln.tools.bench.samples import sample_inputs

CORPUS_HELP = "a folder with the public models that docs/models.md lists"
OUTSIDE_THE_MEANS = ("whisper_encoder_f32", "yolo11n_int8")
FLOAT_KINDS = ("float32", "float16")
BYTE_KINDS = ("int8", "uint8")
_KINDS = {"f32": "float32", "f16": "float16"} | {kind: kind for kind in (*BYTE_KINDS, "int16x8", "hybrid")}
# The length of the error, over that of the reference's output. The bound for quantised models is wide: peers round in
# their own ways, and only one that computes something else should be left out.
_FLOAT_ERROR, _QUANTIZED_ERROR = 1e-3, 0.3


@dataclass
class Case:
    path: Path
    kind: str  # as the corpus's manifest names them
    answers: Sequence[dict[str, Any]] = ()

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def model(self) -> Model:
        return nnkiln.load(self.path)

    def tensors(self, end: str) -> list[Tensor]:
        subgraph = self.model.subgraphs[0]
        return [subgraph.tensors[number] for number in getattr(subgraph, end)]

    def inputs(self) -> list[Array]:
        """Seeded noise. Token numbers and masks are one, since a mask of zeros would hide every token."""
        return [x + 1 if x.dtype == np.int32 else x for x in sample_inputs(self.tensors("inputs"))]

    @cached_property
    def expected(self) -> list[Array]:
        """Of the second call, since a contender has made one already, and a model may have state."""
        network = nnkiln.compile(self.model, "reference")
        if engine_of(network).survey.is_stateful:
            network.run(*self.inputs())
        return network.run(*self.inputs())

    def objection(self, call: Callable[[], Sequence[Array]], inputs: Sequence[Array]) -> str:
        """Why `call`, which reads `inputs`, does not count; empty if it does. A real input may be left in them."""
        for answer in self.answers:
            values = np.load(self.path.parent / answer["input"]).astype(np.float64)
            inputs[0][...] = values * answer["mul"] + answer["add"]
            if not _is_known(answer, call()):
                return "misses a known answer"
        if not self.answers:
            bound = _FLOAT_ERROR if self.kind in FLOAT_KINDS else _QUANTIZED_ERROR
            for tensor, actual, expected in zip(self.tensors("outputs"), call(), self.expected, strict=True):
                ours, theirs = (y.astype(np.float64).ravel() - tensor.zero_point for y in (expected, actual))
                if ours.size != theirs.size or not np.linalg.norm(theirs - ours) <= bound * np.linalg.norm(ours):
                    return "disagrees with the reference"
        return ""


def _is_known(answer: dict[str, Any], outputs: Sequence[Array]) -> bool:
    values = outputs[answer["output"]][tuple(answer.get("at", ()))].reshape(-1)[: answer.get("first")]
    if answer["check"] == "close":
        return np.allclose(values, answer["expect"], rtol=0, atol=answer["atol"])
    best = [values.argmax()] if answer["check"] == "argmax" else np.argsort(values, kind="stable")[-answer["k"] :]
    return answer["expect"] in best


def find_cases(corpus: Path | None, made: Path) -> tuple[list[Case], list[str]]:
    """The cases, and a note for whatever is missing."""
    cases = _public_cases(corpus) if corpus else []
    notes = [] if cases else [f"there are no public models; --corpus takes {CORPUS_HELP}"]
    for name in (name for converter in CONVERTERS for name in converter.models):
        if (path := made / f"{name}.tflite").exists():
            cases.append(Case(path, _kind_of(path)))
        else:
            notes.append(f"{name} is not in {made}; make_models.py makes it")
    return cases, notes


def _public_cases(corpus: Path) -> list[Case]:
    """Those that a manifest marks, with its known answers; without one, each file whose name ends in a kind."""
    if (manifest := corpus / "manifest.json").exists():
        entries = json.loads(manifest.read_text())
        listed = [Case(corpus / e["file"], e["kind"], e.get("known_answers", ())) for e in entries if e["bench"]]
        return listed + [
            Case(path, _kind_of(path)) for path in corpus.glob("*/*.tflite") if path.stem in OUTSIDE_THE_MEANS
        ]
    return [Case(path, _kind_of(path)) for path in sorted(corpus.glob("*.tflite")) if _kind_of(path)]


def _kind_of(path: Path) -> str:
    return _KINDS.get(path.stem.rpartition("_")[2], "")
