"""Which precision each operator gets."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from nnkiln.transform.quantizing.exceptions import REASONS
from nnkiln.transform.quantizing.kinds import ACTIVATION_TYPES, Precision, Scheme, has_kernel
from nnkiln.transform.quantizing.study import Study
from nnkiln.transform.quantizing.weights import stored_positions

Place: TypeAlias = tuple[int, int]  # a subgraph, and an operator in it
Raised: TypeAlias = Mapping[Place, Precision]  # operators that get more bits than the scheme gives

_RAISED = "it was raised to meet the greatest error"
_UNSEEN = "no samples reach it"
_FOLLOWING = "it follows its neighbours"
CHOSEN_REASONS = (_RAISED, _FOLLOWING, *REASONS.values())


class Plan:
    """For one subgraph."""

    def __init__(
        self, study: Study, scheme: Scheme, raised: Mapping[int, Precision], excepted: Mapping[int, Precision]
    ) -> None:
        self._study = study
        self.precisions: list[Precision] = ["float32"] * len(study.graph.operators)
        self.reasons: dict[int, str] = {}  # why an operator has another precision than the scheme
        for index in range(len(self.precisions)):
            self._place(index, raised.get(index, excepted.get(index, scheme)))
            if index in raised or index in excepted:
                self.reasons.setdefault(index, _RAISED if index in raised else REASONS[excepted[index]])
        if scheme in ACTIVATION_TYPES and study.observed:
            self._follow_neighbours(scheme, raised)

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
