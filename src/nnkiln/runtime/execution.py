"""One run of a network: goes from stage to stage, calling compiled regions and the reference between them."""

import threading
import time
from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np

from nnkiln.backends import reference
from nnkiln.backends.interface import Call
from nnkiln.compiler.specialize import is_constant
from nnkiln.graph import Array, ExecutionError, ModelError
from nnkiln.ops import Node
from nnkiln.ops.state import CANCELLED, State
from nnkiln.runtime.arguments import is_dense
from nnkiln.runtime.stages import Region, Stage, Stages

_NEVER_CANCELLED = np.zeros((), np.bool_)


class LoopTimeout(ExecutionError, TimeoutError):
    """A run's loops were still going when its time was up."""


def state_arguments(region: Region, state: State, cancelled: Array = _NEVER_CANCELLED) -> tuple[Array, ...]:
    return tuple(cancelled if key == CANCELLED else state.array(key, tensor) for key, tensor in region.states.items())


class Execution:
    def __init__(self, stages: Stages, state: State, timeout: float | None = None) -> None:
        self.state = state
        self._stages = stages
        self._timeout = timeout
        self._deadline: float | None = None  # counted from the first loop or call, so compiling is left out

    def call(self, node: Node, subgraph: int, arguments: Sequence[Array]) -> list[Array]:
        self.check_deadline()  # calls that each make two more go on as long as any loop
        constants = [tensor for tensor in node.inputs if tensor is not None and is_constant(tensor)]
        started = time.monotonic()
        stage = self._stages.called(subgraph, arguments, constants, self.state.layout)
        if self._deadline is not None:
            self._deadline += time.monotonic() - started
        return self.run(stage, arguments)[0]

    def check_deadline(self) -> None:
        if self._timeout is not None and self._time_left() < 0:
            raise self._timed_out()

    def run(self, stage: Stage, arguments: Sequence[Array]) -> tuple[list[Array], set[int]]:
        """The subgraph's outputs, and the ids of those arrays that are new and that nothing else refers to."""
        index, subgraph = stage.walk.graph.index, stage.walk.graph.subgraph
        values, fresh = dict(zip(subgraph.inputs, arguments, strict=True)), {}
        for number in subgraph.inputs:
            if subgraph.tensors[number].is_variable:
                reference.store_variable(self, (index, number), subgraph.tensors[number], values[number])
        while True:
            for step, releases in zip(stage.steps, stage.releases, strict=True):
                if isinstance(step, Region):
                    fresh = self._call(step, values)
                    values.update(fresh)
                else:
                    self._run_node(step, values)
                for number in releases:
                    values.pop(number, None)
            if stage.unresolved is None:
                break
            shapes = tuple((n, values[n].shape) for n in stage.unresolved.operator.outputs if n in values)
            try:
                stage = self._stages.after(stage, shapes, self.state.layout)
            except ModelError as error:
                raise ExecutionError(f"after {stage.unresolved} gave {[list(s) for _, s in shapes]}, {error}") from None

        def output(number: int) -> Array:
            tensor = stage.walk.tensors[number]
            if tensor.is_variable:
                return self.state.array((index, number), tensor).copy()
            return values[number] if tensor.value is None or number in values else tensor.value

        return list(map(output, subgraph.outputs)), {id(fresh[n]) for n in subgraph.outputs if n in fresh}

    def _run_node(self, node: Node, values: MutableMapping[int, Array]) -> None:
        reference.run_node(node, values, self)

    def _executable(self, region: Region) -> Call:
        return region.executable

    def _call(self, region: Region, values: Mapping[int, Array]) -> dict[int, Array]:
        inputs = [values[n] if is_dense(values[n]) else values[n].copy() for n in region.inputs]
        outputs = {number: np.empty(tensor.shape, tensor.dtype.numpy) for number, tensor in region.outputs.items()}
        if self._timeout is None or CANCELLED not in region.states:
            self._executable(region)((*inputs, *outputs.values(), *state_arguments(region, self.state)))
            return outputs
        cancelled = np.zeros((), np.bool_)
        timer = threading.Timer(self._time_left(), cancelled.fill, [True])
        timer.start()
        try:
            self._executable(region)((*inputs, *outputs.values(), *state_arguments(region, self.state, cancelled)))
        finally:
            timer.cancel()
            if cancelled:  # this also explains any error in the kernels that followed the unfinished loop
                raise self._timed_out()
        return outputs

    def _time_left(self) -> float:
        assert self._timeout is not None
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        return self._deadline - time.monotonic()

    def _timed_out(self) -> LoopTimeout:
        return LoopTimeout(f"a loop was still running after {self._timeout:g} s")
