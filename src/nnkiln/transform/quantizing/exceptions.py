"""The operators that get more bits than their scheme by default, as it would ruin their results."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.transform.quantizing.kinds import Precision, Scheme, has_kernel
from nnkiln.transform.quantizing.ranges import snapped
from nnkiln.transform.quantizing.study import Study
from nnkiln.transform.quantizing.weights import stored_positions

_COARSEST, _COARSEST_OUTPUT = 0.06, 0.02  # the error that eight bits may leave in a tensor
_FEWEST_TERMS = 32  # of a sum, for the errors of four bits to even out
_LEAST_SHARE = 0.1  # of the largest layer's weights, for four bits
_LARGE = 1 << 16  # weights that are worth four bits even beside a language model's last layer

REASONS: dict[Precision, str] = {
    "int16x8": "outliers leave too few of 256 steps for the other values",
    "int8 weights": "it is so small that four bits would cost much and save little",
}


def exceptions(study: Study, scheme: Scheme, gives_floats: bool) -> dict[int, Precision]:
    if scheme == "int8":
        return dict.fromkeys(_around_outliers(study, gives_floats), "int16x8")
    return dict.fromkeys(_small(study) if scheme == "int4" else (), "int8 weights")


def _around_outliers(study: Study, gives_floats: bool) -> set[int]:
    """A transformer has channels a hundred times the rest. A detector's scores reach −1,000, and matter around zero."""
    found, graph, links = set[int](), study.graph, study.links
    for number, seen in study.observed.items():
        family, is_output = study.families[number], number in graph.outputs
        writers = {links.producer[n] for n in family if n in links.producer}
        touching = writers | {index for n in family for index in links.readers[n]}
        touching = {index for index in touching if index not in study.obstacles}
        if (is_output and not gives_floats) or not all(
            has_kernel(graph.operators[i].name, DType.INT16) for i in touching
        ):
            continue
        if is_output and writers.isdisjoint(study.layers):  # probabilities keep the specification's steps
            continue
        rows = study.as_read(number, seen.rows)
        errors = rows - study.as_read(number, snapped(seen.rows, DType.INT8, study.quantization(number, DType.INT8)))
        reader = links.sole_reader(number)
        if not (is_output or (reader and reader.name == "SOFTMAX")):
            rows = _without_outliers(rows)
        if np.linalg.norm(errors) > (_COARSEST_OUTPUT if is_output else _COARSEST) * np.linalg.norm(rows):
            found.update(index for index in touching if not study.is_moving(index))
    return found


def _without_outliers(rows: Array) -> Array:
    """They would hide what becomes of the rest."""
    sizes = np.abs(rows[rows != 0])
    return np.minimum(sizes, np.quantile(sizes, 0.995)) if sizes.size else rows


def _small(study: Study) -> list[int]:
    largest = max((layer.weights.size for layer in study.layers.values()), default=0)

    def is_small(index: int) -> bool:
        stored = [
            study.graph.tensors[study.graph.operators[index].inputs[at]]
            for at in stored_positions(study, index, "int4")
        ]
        if stored and (layer := study.layers.get(index)):
            return layer.depth * layer.taps < _FEWEST_TERMS or layer.weights.size < min(_LEAST_SHARE * largest, _LARGE)
        return any(tensor.shape[-1] < _FEWEST_TERMS for tensor in stored)

    return list(filter(is_small, range(len(study.graph.operators))))
