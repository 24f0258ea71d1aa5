"""`run(observe=...)`: a second program for the same entry point and state, which also gives out its inner tensors."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from nnkiln.graph import Array, UnsupportedError
from nnkiln.runtime.arguments import check_targets
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.transform.exposing import activations, is_called, with_more_outputs

# Clones share the code, but each has its own state, and so its own engine.
_CODES: "WeakKeyDictionary[SharedCode, dict[int, SharedCode]]" = WeakKeyDictionary()
_OBSERVERS: "WeakKeyDictionary[Engine, Observer]" = WeakKeyDictionary()


class Observer:
    def __init__(self, engine: Engine) -> None:
        model, index, subgraph = engine.code.model, engine.index, engine.subgraph
        if is_called(model, index):
            raise UnsupportedError(f"subgraph {index} cannot be observed, as an operator calls it too")
        numbers, codes = activations(subgraph), _CODES.setdefault(engine.code, {})
        if index not in codes:
            exposed = with_more_outputs(model, index, sorted({*numbers} - {*subgraph.outputs}))
            codes[index] = SharedCode(exposed, engine.code.settings)
        self._engine = Engine(codes[index], engine.signature, engine.chosen, sibling=engine)
        self._outputs = engine.outputs
        places = {number: at for at, number in enumerate(self._engine.subgraph.outputs)}
        self._shown = [(subgraph.tensors[number].name or f"#{number}", places[number]) for number in numbers]

    def run(self, arrays: Sequence[Array], out: Any) -> tuple[list[Array], list[tuple[str, Array]]]:
        """The outputs, and each tensor with its name."""
        if out is not None:  # refuse it before the state moves on, if that can be told
            with self._engine.turn():
                stage = self._engine.stage([array.shape for array in arrays], arrays)
            made = [stage.walk.tensors[n].shape for n in self._engine.subgraph.outputs[: len(self._outputs)]]
            check_targets(self._outputs, out, None if stage.unresolved else made)
        results = self._engine.run(arrays)
        ends = results[: len(self._outputs)]
        if out is None:
            outputs = [end.copy() for end in ends]  # the callback may keep or change what it gets
        else:
            outputs = check_targets(self._outputs, out, [end.shape for end in ends])
            for target, end in zip(outputs, ends, strict=True):
                target[...] = end
        return outputs, [(name, results[at]) for name, at in self._shown]


def observed(
    engine: Engine,
    arrays: Sequence[Array],
    out: Any,
    observe: Callable[[str, Array], object],
    timed: Callable[..., Any],
) -> list[Array]:
    """The callback comes after the run, so it holds no lock and uses up none of the time that `timed` allows."""

    def work() -> object:
        if engine not in _OBSERVERS:
            _OBSERVERS[engine] = Observer(engine)
        return _OBSERVERS[engine].run(arrays, out)

    outputs: list[Array]
    outputs, tensors = timed(work)
    for name, array in tensors:
        observe(name, array)
    return outputs
