"""Which precision each operator gets."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from nnkiln.graph import DType
from nnkiln.transform.quantizing.kinds import ACTIVATION_TYPES, Precision, Scheme, has_kernel
from nnkiln.transform.quantizing.ranges import snapped
from nnkiln.transform.quantizing.study import Study
from nnkiln.transform.quantizing.weights import stored_positions

Place: TypeAlias = tuple[int, int]  # a subgraph, and an operator in it
Raised: TypeAlias = Mapping[Place, Precision]  # operators that get more bits than the scheme gives

_RAISED = "it was raised to meet the greatest error"
_UNSEEN = "no samples reach it"
_FOLLOWING = "it follows its neighbours"
_FINE = "eight bits are too coarse for the output that it writes"
_SMALL = "it is so small that four bits would cost much and save little"
CHOSEN_REASONS = (_RAISED, _FOLLOWING, _FINE, _SMALL)
_FEWEST_TERMS = 32  # of a sum, for the errors of four bits to even out
_LEAST_SHARE = 0.1  # of the largest layer's weights, for four bits
_COARSEST = 0.02  # of an output's size: what rounding it may cost


class Plan:
    """For one subgraph."""

    def __init__(self, study: Study, scheme: Scheme, raised: Mapping[int, Precision], gives_floats: bool) -> None:
        self._study = study
        self.precisions: list[Precision] = ["float32"] * len(study.graph.operators)
        self.reasons: dict[int, str] = {}  # why an operator has another precision than the scheme
        fine = self._behind_coarse_outputs() if scheme == "int8" and gives_floats else set()
        for index in range(len(self.precisions)):
            self._place(index, raised.get(index, "int16x8" if index in fine else scheme))
            if index in raised or index in fine:
                self.reasons.setdefault(index, _RAISED if index in raised else _FINE)
        if scheme in ACTIVATION_TYPES and study.observed:
            self._follow_neighbours(scheme, raised)

    def _behind_coarse_outputs(self) -> set[int]:
        """A detector's scores reach −1,000 where there is nothing, and matter around zero."""
        study, layers = self._study, set[int]()
        for number in study.observed.keys() & study.graph.outputs:
            writers = study.layers.keys() & {study.links.producer.get(member) for member in study.families[number]}
            rows = study.observed[number].rows
            errors = rows - snapped(rows, DType.INT8, study.quantization(number, DType.INT8))
            if np.linalg.norm(errors) > _COARSEST * np.linalg.norm(rows):
                layers |= writers
        return layers

    def _place(self, index: int, wanted: Precision) -> None:
        study, op = self._study, self._study.graph.operators[index]
        if wanted in ACTIVATION_TYPES:
            if not study.links.floats((*op.inputs, *op.outputs)):
                return
            why = study.obstacles.get(index, "") if study.observed else _UNSEEN
            if not (why or has_kernel(op.name, ACTIVATION_TYPES[wanted])):
                why = f"LiteRT has no {ACTIVATION_TYPES[wanted]} kernel for it"
            if not why:
                self.precisions[index] = wanted
                return
            self.reasons[index], wanted = why, "dynamic"
        if wanted != "float32" and stored_positions(study, index, wanted):
            self.precisions[index] = wanted
            if wanted == "int4" and self._is_small(index):
                self.precisions[index], self.reasons[index] = "int8 weights", _SMALL

    def _is_small(self, index: int) -> bool:
        study = self._study
        if layer := study.layers.get(index):
            largest = max(each.weights.size for each in study.layers.values())
            return layer.depth * layer.taps < _FEWEST_TERMS or layer.weights.size < _LEAST_SHARE * largest
        inputs = study.graph.operators[index].inputs
        return any(
            study.graph.tensors[inputs[at]].shape[-1] < _FEWEST_TERMS for at in stored_positions(study, index, "int4")
        )

    def _follow_neighbours(self, scheme: Scheme, raised: Mapping[int, Precision]) -> None:
        """An operator that only moves data is no reason to round it."""
        study, links = self._study, self._study.links
        for family in {family[0]: family for family in study.families.values()}.values():
            writers = {links.producer.get(number) for number in family}
            readers = {index for number in family for index in links.readers[number]}
            moving = {index for index in writers | readers if index is not None and study.is_moving(index)}
            sources = {index for index in writers if index is not None} - moving
            precision = self._widest(sources) if None not in writers else None
            precision = precision or self._widest(readers - moving) or (None if sources or readers - moving else scheme)
            for index in moving - raised.keys():
                name = study.graph.operators[index].name
                if precision and has_kernel(name, ACTIVATION_TYPES[precision]):
                    self.precisions[index] = precision
                else:
                    self.precisions[index] = "dynamic" if stored_positions(study, index, "dynamic") else "float32"
                if self.precisions[index] != scheme:
                    self.reasons.setdefault(index, _FOLLOWING)

    def _widest(self, indices: Iterable[int]) -> Precision | None:
        """If there are any, and all take integers."""
        found = {self.precisions[index] for index in indices}
        if not found or not found <= ACTIVATION_TYPES.keys():
            return None
        return "int16x8" if "int16x8" in found else "int8"
