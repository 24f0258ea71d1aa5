"""The engines behind one `Interpreter`, and the means to run its last call again with an inner tensor as an output."""

from collections.abc import Sequence

from nnkiln.graph import Array, Model
from nnkiln.graph.model import usable_signatures
from nnkiln.ops.state import State
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings
from nnkiln.transform.exposing import with_more_outputs

_MOST_RECORDED_BYTES = 1 << 22  # of inputs, and of state
_MOST_RECORDED_CALLS = 128  # between two copies of the state


class Engines:
    """All that it makes share their variables."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self._code = SharedCode(model, settings)
        self._latest: tuple[object, SharedCode] = None, self._code  # a replay's code is often wanted next
        self._first: Engine | None = None
        self.recording: Recording | None = None  # that nothing else has touched the state since

    def make(self, index: int, kept: Sequence[int] = ()) -> Engine:
        """For that subgraph, with the tensors `kept` as further outputs."""
        engine = Engine(self._code_for(index, kept), self._key(index), sibling=self._first)
        self._first = self._first or engine
        return engine

    def replay(
        self, index: int, kept: Sequence[int], state: State, calls: Sequence[Sequence[Array]]
    ) -> dict[int, Array]:
        """The outputs of the last of some calls, by tensor. `state` stays as it is."""
        engine = Engine(self._code_for(index, kept), self._key(index))
        engine.state = state.copy()
        for inputs in calls:
            results = engine.run(inputs)
        return dict(zip(engine.subgraph.outputs, results, strict=True))

    def _key(self, index: int) -> str | None:
        return next((each.key for each in usable_signatures(self.model) if each.subgraph == index), None)

    def _code_for(self, index: int, kept: Sequence[int]) -> SharedCode:
        key = index, sorted(kept)
        if kept and key != self._latest[0]:
            self._latest = key, SharedCode(with_more_outputs(self.model, *key), self._code.settings)
        return self._latest[1] if kept else self._code


class Recording:
    """A copy of the state, and the inputs of each call since. That costs less than to copy the state for every call."""

    def __init__(self, state: State, inputs: Sequence[Array]) -> None:
        """`inputs` are those of the call that is about to start."""
        input_bytes, state_bytes = (sum(array.nbytes for array in each) for each in (inputs, state.arrays.values()))
        fits = max(input_bytes, state_bytes) <= _MOST_RECORDED_BYTES
        self.state = state.copy() if fits else None
        self.calls: list[Sequence[Array]] = [[array.copy() for array in inputs]] if fits else []
        self.room = (
            min(_MOST_RECORDED_BYTES // max(input_bytes, 1), _MOST_RECORDED_CALLS) - 1 if fits else 0
        )  # for calls
