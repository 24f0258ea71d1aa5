"""One stage for many sizes: how it is made, and how it becomes the stage of one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nnkiln import debug, ops
from nnkiln.backends.interface import Resizable
from nnkiln.graph import Error, OutOfMemory, Shape, Tensor
from nnkiln.graph.errors import Timeout
from nnkiln.graph.formulas import Formulas, filled
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import Narrowed, Scope, is_symbolic
from nnkiln.ops import Node
from nnkiln.runtime.saved import Form
from nnkiln.runtime.steps import Region, Stage
from nnkiln.transform.size_arithmetic import holding
from nnkiln.transform.specialize import Walk, is_constant

_T = TypeVar("_T")
_MOST_COLOURS = 4  # a shorter axis that keeps the file's size is no height, width or length
_USUAL_LENGTH, _USUAL_SIDE = 128, 256


class StartOver(Exception):
    """The request itself has changed."""


class Symbol(NamedTuple):
    typical: int
    least: int = 1


FIXED = Symbol(0)  # for a number that stays a constant


def symbols_of(stated: Tensor, shape: Shape, *, only_changed: bool = False) -> tuple[Symbol, ...]:
    """For each axis of a tensor that has this shape, and another in the file."""
    if stated.is_variable:
        return (FIXED,) * len(shape)
    sizes = _in_the_file(stated, len(shape))

    def typical(axis: int) -> int:
        if shape[axis] == sizes[axis] and (only_changed or (axis and shape[axis] <= _MOST_COLOURS)):
            return 0
        if stated.rank == len(shape) and stated.shape[axis] > 1:
            return stated.shape[axis]
        return 2 if not axis and len(shape) > 1 else _USUAL_SIDE if len(shape) > 3 else _USUAL_LENGTH

    return tuple(Symbol(typical(axis)) for axis in range(len(shape)))


def inner_symbols_of(stated: Tensor, shape: Shape) -> tuple[Symbol, ...]:
    """The same for a tensor that is no input of the model. A size that is just as the file fixes it has none."""
    sizes = zip(symbols_of(stated, shape), shape, _in_the_file(stated, len(shape)), strict=True)
    return tuple(FIXED if size == fixed or is_constant(stated) else symbol for symbol, size, fixed in sizes)


def with_inner_shape(stated: Tensor, shape: Shape) -> Tensor:
    """The comparison makes it a condition of the plan that `inner_symbols_of` gives these symbols."""
    _ = [size == fixed for size, fixed in zip(shape, _in_the_file(stated, len(shape)), strict=True)]
    return stated.with_shape(shape)


def _in_the_file(stated: Tensor, rank: int) -> Shape:
    """With -1 for each size that is open."""
    return (stated.shape_signature or stated.shape) if stated.rank == rank else (-1,) * rank


def generalized(make: Callable[[Scope], _T], symbols: Sequence[Symbol], numbers: Sequence[int]) -> tuple[_T, Scope]:
    """What `make` gives with as many of `numbers` left to the run as it allows; at worst, with none."""
    scope = Scope()
    for position, (symbol, number) in enumerate(zip(symbols, numbers, strict=True)):
        scope.symbol(number, symbol.typical, symbol.least)
        if not symbol.typical:
            scope.fix(position)
    while True:
        try:
            return make(scope), scope
        except Narrowed:
            continue
        except (OutOfMemory, StartOver, Timeout):
            raise
        except Exception as error:  # if it is the model's or the caller's fault, it comes again with plain numbers
            if not is_symbolic(*scope.arguments):
                raise
            give_up(error)
            for position in range(len(numbers)):
                scope.fix(position)


def give_up(error: Exception) -> None:
    if not isinstance(error, Error):
        debug.show(debug.Level.PLACEMENT, lambda: f"no general program, because of {error!r}")


@frozen(eq=False)
class Plan:
    """A stage whose shapes may hold symbols, with the conditions on those. Exact code has none."""

    stage: Stage
    symbols: tuple[Symbol, ...]
    conditions: Sequence[Formulas]
    formulas: Formulas
    forms: Sequence[Form]  # of each tensor, in words

    @staticmethod
    def of(stage: Stage, scope: Scope, symbols: tuple[Symbol, ...]) -> "Plan":
        conditions = [step.conditions for step in stage.steps if isinstance(step, Region) and step.conditions]
        forms = [(tensor.shape, tensor.sizes) for tensor in stage.walk.tensors]
        formulas, forms = Formulas.of(forms) if is_symbolic(*scope.arguments) else (Formulas(), forms)
        return Plan(stage, symbols, list(dict.fromkeys([Formulas.of_conditions(scope), *conditions])), formulas, forms)

    def serves(self, numbers: Sequence[int]) -> bool:
        return all(conditions.hold_at(numbers) for conditions in self.conditions)

    def walk_at(self, numbers: Sequence[int]) -> Walk:
        """The numbers may be the symbols of a later stage."""
        walk = self.stage.walk
        if not self.formulas.words:
            return walk
        tensors = _Tensors(walk.tensors, self.forms, self.formulas.at(numbers))
        return replace(walk, tensors=cast(list[Tensor], tensors), derived={})

    def at(self, numbers: tuple[int, ...]) -> Stage:
        walk = self.walk_at(numbers)

        def bound(step: Region | Node) -> Region | Node:
            if isinstance(step, Node):
                return ops.bind(step.operator, step.index, walk.tensors, step.subgraphs, step.subgraph)
            inputs, outputs = ({n: walk.tensors[n] for n in ends} for ends in (step.inputs, step.outputs))
            return replace(
                step, executable=cast(Resizable, step.executable).at(numbers), inputs=inputs, outputs=outputs
            )

        steps = list(map(bound, self.stage.steps)) if self.formulas.words else self.stage.steps
        unresolved = cast(Node, steps[-1]) if self.stage.unresolved and not self.stage.pause else self.stage.unresolved
        return replace(self.stage, steps=steps, walk=walk, unresolved=unresolved, source=(self, numbers))


class _Tensors(Sequence[Tensor]):
    """A plan's tensors at some sizes. A call looks at few of them, so each is made when it is asked for."""

    def __init__(self, tensors: Sequence[Tensor], forms: Sequence[Form], words: Sequence[int]) -> None:
        self._tensors, self._forms, self._words = tensors, forms, words
        self._made: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, number: Any) -> Any:
        if number not in self._made:
            tensor, (shape, sizes) = self._tensors[number], filled(self._forms[number], self._words)
            tensor = tensor.with_shape(shape)
            self._made[number] = holding(tensor, np.array(sizes, object).reshape(shape)) if sizes else tensor
        return self._made[number]
