"""One run of a network: goes from stage to stage, calling compiled regions and the reference between them."""

import time
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from nnkiln.backends import reference
from nnkiln.backends.interface import Arguments, Call
from nnkiln.graph import Array, ExecutionError, Fault, ModelError, Tensor, memory
from nnkiln.graph.deadlines import check_time, within
from nnkiln.ops import Node
from nnkiln.ops.state import Held, State
from nnkiln.runtime.arguments import is_dense
from nnkiln.runtime.choosing import Stages
from nnkiln.runtime.steps import Region, Stage

_T = TypeVar("_T")


def state_arguments(region: Region, state: State) -> tuple[Array | Held, ...]:
    """This moves the state to where the region's back end keeps it."""
    home, states = region.executable.home, region.states.items()
    return tuple(state.held(key, tensor, home) if home else state.array(key, tensor) for key, tensor in states)


def with_updates(region: Region, executable: Call) -> Call:
    """`executable`, for outputs that do not hold the inputs that they update yet."""
    places = [(len(region.inputs) + output, input) for output, input in region.updates.items()]

    def call(arguments: Arguments) -> None:
        for output, input in places:
            arguments[output][...] = arguments[input]  # NumPy does nothing where the two are the same memory
        executable(arguments)

    return call if places else executable


class Execution:
    def __init__(self, stages: Stages, state: State, loop_timeout: float | None = None) -> None:
        """`loop_timeout` is NNAPI's. It counts from the first loop or call, and leaves out compiling their bodies."""
        self.state = state
        self._stages = stages
        self._loop_timeout = loop_timeout
        self._loop_deadline: float | None = None
        self._planned: dict[int, Sequence[Tensor]] = {}  # the tensors of the plan that each subgraph is in

    def call(self, node: Node, subgraph: int, arguments: Sequence[Array]) -> list[Array]:
        known = self._stages.constant_arguments(node, self._planned.get(node.subgraph, ()))
        started = time.monotonic()
        stage = self._stages.called(subgraph, arguments, known, self.state.layout)
        if self._loop_deadline is not None:
            self._loop_deadline += time.monotonic() - started

        def run_body() -> list[Array]:
            check_time()  # a body may have no steps
            return self.run(stage, arguments)[0]

        return self.in_a_loop(run_body)

    def run(
        self, stage: Stage, arguments: Sequence[Array], spent: Collection[tuple[int, int]] = ()
    ) -> tuple[list[Array], set[int]]:
        """The subgraph's outputs, and the ids of those arrays that are new and that nothing else refers to.

        `spent` has pairs of an output and an input whose array the caller wants it in. That counts as new.
        """
        index, subgraph = stage.walk.graph.index, stage.walk.graph.subgraph
        values = dict(zip(subgraph.inputs, arguments, strict=True))
        for number in subgraph.inputs:
            if subgraph.tensors[number].is_variable:
                reference.store_variable(self, (index, number), subgraph.tensors[number], values[number])
        return self.go_on(stage, values, spent)

    def go_on(
        self, stage: Stage, values: dict[int, Array], spent: Collection[tuple[int, int]] = ()
    ) -> tuple[list[Array], set[int]]:
        """As `run`, from any stage on, with the `values` of the tensors that it needs."""
        index, subgraph = stage.walk.graph.index, stage.walk.graph.subgraph
        given, fresh = {output: values[input] for output, input in spent}, {}
        while True:
            memory.require(*stage.transient_bytes)
            self._planned[index] = stage.source[0].stage.walk.tensors
            for step, releases in zip(stage.steps, stage.releases, strict=True):
                check_time()
                if isinstance(step, Region):
                    fresh = self._call(step, values, [pair for pair in spent if pair[1] in releases])
                    values.update(fresh)
                else:
                    self._run_node(step, values)
                    spent = [pair for pair in spent if pair[1] not in step.operator.inputs]  # it may give a view
                for number in releases:
                    values.pop(number, None)
            if stage.unresolved is None:
                break
            stage = self._after(stage, values)

        def output(number: int) -> Array:
            tensor = stage.walk.tensors[number]
            if tensor.is_variable:
                return self.state.array((index, number), tensor).copy()
            return values[number] if tensor.value is None or number in values else tensor.value

        fresh |= {number: array for number, array in given.items() if values.get(number) is array}
        return list(map(output, subgraph.outputs)), {id(fresh[n]) for n in subgraph.outputs if n in fresh}

    def _after(self, stage: Stage, values: dict[int, Array]) -> Stage:
        if pause := stage.pause:
            found = tuple(tuple(values[number].reshape(-1).tolist()) for number in pause.awaited)
            values.update({number: values[number][: found[0][0]] for number in pause.counted if number in values})
        else:
            found = tuple(values[number].shape for number in stage.given_by_reference)
        try:
            return self._stages.after(stage, found, self.state.layout)
        except ModelError as error:
            shapes = [list(values[n].shape) for n in stage.given_by_reference if n in values]
            cause = f"after {stage.unresolved} gave {shapes}" if shapes else f"with the computed {[*map(list, found)]}"
            raise Fault.of(error).error(ExecutionError, f"{cause}, {error}") from None

    def _run_node(self, node: Node, values: MutableMapping[int, Array]) -> None:
        reference.run_node(node, values, self)

    def _executable(self, region: Region) -> Call:
        return region.executable

    def _call(
        self, region: Region, values: Mapping[int, Array], spent: Collection[tuple[int, int]]
    ) -> dict[int, Array]:
        inputs = [values[n] if is_dense(values[n]) else values[n].copy() for n in region.inputs]
        outputs, numbers = {}, list(region.inputs)
        for position, (number, tensor) in enumerate(region.outputs.items()):
            updated = region.updates.get(position)
            is_in_place = updated is not None and (number, numbers[updated]) in spent
            outputs[number] = inputs[updated or 0] if is_in_place else np.empty(tensor.shape, tensor.dtype.numpy)
        arguments = *inputs, *outputs.values(), *state_arguments(region, self.state)
        call = partial(with_updates(region, self._executable(region)), arguments)
        if region.calls_subgraphs:
            self.in_a_loop(call)
        else:
            call()
        return outputs

    def in_a_loop(self, work: Callable[[], _T]) -> _T:
        if self._loop_timeout is None:
            return work()
        if self._loop_deadline is None:
            self._loop_deadline = time.monotonic() + self._loop_timeout
        problem = f"a loop was still running after {self._loop_timeout:g} s"
        return within(self._loop_deadline - time.monotonic(), problem, work)
