"""A model made ready to run: `compile`, and the network that it returns."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from nnkiln.backends import NO_LLVM, BackendName, Precision, has_llvm, reference
from nnkiln.backends.interface import Backend
from nnkiln.backends.locks import before_any_fork, prepared
from nnkiln.formats import Source, load
from nnkiln.graph import (
    Array,
    Error,
    InputError,
    Model,
    ModelError,
    OutOfMemory,
    Shape,
    limits,
    memory,
    validate,
)
from nnkiln.graph.deadlines import Holding, within
from nnkiln.graph.model import signature_named, subgraph_at, usable_signatures
from nnkiln.ops import bind, output_shapes
from nnkiln.ops.state import State
from nnkiln.runtime import footprint
from nnkiln.runtime.arguments import TensorInfo, arrange, check_targets, describe
from nnkiln.runtime.direct import Direct, decline, direct_call, rewired_call
from nnkiln.runtime.execution import Execution
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.placement import Fallbacks, Placement
from nnkiln.runtime.stages import Region, Stage, Stages
from nnkiln.runtime.survey import OperatorSummary
from nnkiln.transform.liveness import has_effect
from nnkiln.transform.specialize import Specializer

if TYPE_CHECKING:
    from nnkiln.runtime.profile import Profile


@dataclass(frozen=True)
class Summary:
    arena_bytes: int
    operators: Sequence[OperatorSummary]  # in step with `Network.placement`


def compile(
    model: Model | Source,
    backend: str = "cpu",
    threads: int | None = None,
    *,
    signature: str | None = None,
    strict: bool = False,
    device: int | str | None = None,
    precision: str = "float32",
) -> "Network":
    """Make a model, or the file or bytes of one, ready to run.

    `backend` is "cpu", "opencl" or "reference". `threads` defaults to the cores that this process may use. `signature`
    picks one of a model's entry points. With `strict`, an operator that the back end lacks is an error; without, it
    runs on another, with a warning.

    For "opencl", `device` is a device's number or a part of its name, by default a GPU's. A `precision` of "float16"
    lets float convolutions and matrix products use half precision.
    """
    network = Network(stages_for(model, backend, threads, strict, device=device, precision=precision), signature)
    network._prepare()
    return network


def stages_for(
    model: Model | Source,
    backend: str,
    threads: int | None,
    strict: bool = False,
    cache_dir: Path | None = None,
    device: int | str | None = None,
    precision: str = "float32",
) -> Stages:
    """`cache_dir` takes the place of the user's disk cache."""
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise InputError(f"`threads` must be a positive integer or None, not {threads!r}")
    for kind, given, known in (("back end", backend, BackendName), ("precision", precision, Precision)):
        if given not in get_args(known):
            raise InputError(f"there is no {kind} {given!r}; choose {' or '.join(map(repr, get_args(known)))}")
    if backend != "opencl" and (device is not None or precision != "float32"):
        raise InputError(f"`device` and `precision` are for the opencl back end, not for {backend!r}")
    cpu = partial(_cpu, None if threads is None else int(threads))
    with before_any_fork():
        if isinstance(model, Model):
            validate(model)
        else:
            model = load(model)
    compiler = None
    if backend != reference.NAME:
        compiler = prepared(cpu if backend == "cpu" else partial(_opencl, device, precision))
    fallbacks = Fallbacks(model, backend, strict and compiler is not None)
    if backend == "cpu" and compiler is None:
        places = ((number, at) for number, graph in enumerate(model.subgraphs) for at in range(len(graph.operators)))
        fallbacks.add(dict.fromkeys(places, NO_LLVM))
    stages = Stages(Specializer(model), compiler, fallbacks, cache_dir, cpu)
    stages.settings = {
        "backend": backend,
        "threads": threads,
        "strict": strict,
        "device": device,
        "precision": precision,
    }
    return stages


def _cpu(threads: int | None) -> Backend | None:
    if not has_llvm():
        return None
    from nnkiln.backends.cpu import CpuBackend

    return CpuBackend(threads)


def _opencl(device: int | str | None, precision: str) -> Backend:
    from nnkiln.backends.opencl import OpenClBackend

    return OpenClBackend(device, half=precision == "float16")


@contextmanager
def _compiling_within_memory() -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("there is not enough memory to compile this model") from None


class Network:
    """A compiled model, as `nnkiln.compile` returns it. Several threads may use one at once."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(self, stages: Stages, key: str | None, sibling: "Network | None" = None) -> None:
        model = stages.model
        main = next((signature for signature in usable_signatures(model) if signature.subgraph == 0), None)
        signature = main if key is None else signature_named(model, key)
        self._stages, self._key = stages, key
        self._subgraph = signature.subgraph if signature else 0
        subgraph = subgraph_at(model, self._subgraph)
        self._state: State = sibling._state if sibling else State()
        self._turns: Turns | None = sibling._turns if sibling else None
        self._direct: Direct = decline
        with self._turn(), _compiling_within_memory():
            try:
                self._initialize()
            except Error:  # the survey can say more: it lists all that is wrong with the model
                stages.survey(self._subgraph, self._state.layout)
                raise
            self._survey = stages.survey(self._subgraph, self._state.layout)
        if self._survey.is_stateful and not sibling:
            self._turns = Turns()
        stages.fallbacks.add(self._survey.fallbacks)
        stages.fallbacks.warn()
        stages.by_value(self._subgraph).update(self._survey.by_value)

        input_names, output_names = (signature.inputs, signature.outputs) if signature else ({}, {})

        def infos(numbers: Sequence[int], shapes: Sequence[Shape], names: Mapping[str, int]) -> tuple[TensorInfo, ...]:
            unused = list(names.items()) if key is not None else []
            result = []
            for number, shape in zip(numbers, shapes, strict=True):
                tensor = subgraph.tensors[number]
                at = next((at for at, (_, named) in enumerate(unused) if named == number), None)
                name = tensor.name if at is None else unused.pop(at)[0]
                result.append(TensorInfo(name, shape, tensor.dtype.numpy, tensor.quantization, number, tensor))
            return tuple(result)

        self.inputs = infos(subgraph.inputs, [subgraph.tensors[n].shape for n in subgraph.inputs], input_names)
        self.outputs = infos(subgraph.outputs, self._survey.output_shapes, output_names)
        self._positions = {name: subgraph.inputs.index(number) for name, number in input_names.items()}
        self._positions = {info._tensor.name: at for at, info in enumerate(self.inputs)} | self._positions
        self._positions |= {info.name: at for at, info in enumerate(self.inputs)}

    def run(
        self, /, *inputs: Any, out: Sequence[Array] | Array | None = None, timeout: float | None = None, **named: Any
    ) -> list[Array]:
        """Run once, and return the outputs in the model's order: new arrays, or those of `out`.

        Inputs go by position, by keyword, or as one dict by name. Their sizes may differ from the model's wherever its
        operators allow; each new set of sizes is compiled once. A call that is not done after `timeout` seconds,
        compiling included, ends with an ExecutionError that is also a TimeoutError.
        """
        if timeout is not None:
            if not (isinstance(timeout, int | float | np.integer | np.floating) and timeout >= 0):
                raise InputError(f"`timeout` must be a number of seconds or None, not {timeout!r}")
            seconds = float(min(timeout, threading.TIMEOUT_MAX))
            work = partial(self._run, arrange(self.inputs, self._positions, inputs, named), out)
            return within(seconds, f"the run was not done after its timeout of {seconds:g} s", work)
        if not named:
            outputs = self._direct(inputs, out)
            if outputs is not None:
                return outputs
        return self._run(arrange(self.inputs, self._positions, inputs, named), out)

    def profile(self, /, *inputs: Any, runs: int | None = None, **named: Any) -> "Profile":
        """Time each kernel over `runs` runs, by default as many as half a second allows. The state does not move."""
        from nnkiln.runtime.profiler import profile

        return profile(self, arrange(self.inputs, self._positions, inputs, named), runs)

    @property
    def placement(self) -> list[Placement]:
        """Where each operator of the model runs. One that was folded away counts as on the chosen back end."""
        stages = self._stages
        chosen = stages.backend.name if stages.backend else reference.NAME
        operators = stages.model.subgraphs[self._subgraph].operators
        keys, fallbacks = [(self._subgraph, index) for index in range(len(operators))], stages.fallbacks
        return [
            Placement(operator.name, fallbacks.backends.get(key, chosen), fallbacks.reasons.get(key, ""))
            for operator, key in zip(operators, keys, strict=True)
        ]

    def reset(self) -> None:
        """Put the state back to the start, also for the networks of other signatures that share it."""
        with self._turn():
            self._state.clear()
            self._initialize()

    def clone(self) -> "Network":
        """A network with the same code and weights, and its own copy of the state as it is now."""
        twin = object.__new__(Network)
        vars(twin).update(vars(self))
        if self._turns is not None:
            with self._turns.lock:
                twin._state, twin._turns, twin._direct = self._state.copy(), Turns(), decline
        return twin

    def signature(self, key: str) -> "Network":
        """The network of another of the model's signatures, which shares this one's variables."""
        network = Network(self._stages, key, self)
        network._prepare()
        return network

    def __reduce__(self) -> tuple[Any, ...]:
        from nnkiln.runtime.pickling import reduced

        return reduced(self)

    def __repr__(self) -> str:
        ends = (", ".join(f"{info.name!r} {info}" for info in infos) for infos in (self.inputs, self.outputs))
        return "<nnkiln.Network: {} -> {}>".format(*ends)

    def _run(
        self,
        arrays: Sequence[Array],
        out: Any = None,
        loop_timeout: float | None = None,
        execution: Callable[..., Execution] = Execution,
    ) -> list[Array]:
        """The long way, for checked arrays."""
        is_plain = loop_timeout is None and execution is Execution
        if is_plain and (outputs := self._direct(tuple(arrays), out)) is not None:
            return outputs
        with self._turn():
            try:
                stage = self._stage([array.shape for array in arrays], arrays)
                if out is not None:  # refuse it before the state moves on, if that can be told
                    shapes = [stage.walk.tensors[n].shape for n in stage.walk.graph.subgraph.outputs]
                    check_targets(self.outputs, out, None if stage.unresolved else shapes)
                results, fresh = execution(self._stages, self._state, loop_timeout).run(stage, arrays)
            except OutOfMemory:
                raise
            except MemoryError:
                raise OutOfMemory(f"there is not enough memory to run on {', '.join(map(describe, arrays))}") from None
        copied = []
        for result in results:
            copied.append(id(result) not in fresh)
            fresh.discard(id(result))
        memory.require(sum(result.nbytes for result in compress(results, copied)), "the outputs")
        owned = [result.copy() if is_copied else result for result, is_copied in zip(results, copied, strict=True)]
        if out is None:
            return owned
        targets = check_targets(self.outputs, out, [result.shape for result in owned])
        for target, result in zip(targets, owned, strict=True):
            target[...] = result
        return targets

    def _prepare(self, shapes: Sequence[Shape] | None = None) -> Stage | None:
        """Compile for `shapes`, or for those in the file, unless that takes the inputs' values."""
        if self._stages.by_value(self._subgraph) or (shapes is None and not self._survey.accepts_file_shapes):
            return None
        with self._turn(), _compiling_within_memory():
            stage = self._stage([info.shape for info in self.inputs] if shapes is None else shapes, None)
        footprint.check_first_run(stage, (stage.walk.tensors[info._index] for info in self.inputs))
        return stage

    def _stage(self, shapes: Sequence[Shape], arrays: Sequence[Array] | None) -> Stage:
        if self._turns is not None:
            self._initialize()  # another signature's network may have reset the state
        layout = self._state.layout
        try:
            stage = self._stages.entry(self._subgraph, shapes, arrays, layout)
        except ModelError as error:
            raise InputError(" ".join([f"{self._blame(shapes)}: {error}", *getattr(error, "__notes__", ())])) from None
        if stage.walk.layout == layout:
            if region := stage.whole:
                self._direct = direct_call(region, self._state, self._turns)
            elif not self._stages.by_value(self._subgraph):
                self._direct = rewired_call(stage, self._state, self._turns) or self._direct
        return stage

    def _blame(self, shapes: Sequence[Shape]) -> str:
        resized = [
            f"input {info.name!r} is {info._tensor.dtype}{list(shape)} where the model has {info}"
            for info, shape in zip(self.inputs, shapes, strict=True)
            if shape != info.shape
        ]
        if resized:
            return f"{' and '.join(resized)}, and it cannot be resized to that"
        deciding = [repr(info.name) for info in self.inputs if info._index in self._stages.by_value(self._subgraph)]
        return (
            f"the model cannot run with these values of {', '.join(deciding)}" if deciding else "the model cannot run"
        )

    def _initialize(self) -> None:
        """Run the CALL_ONCE operators that come before any other effect: the code depends on the shapes they give."""
        specializer, state = self._stages.specializer, self._state
        subgraph = specializer.model.subgraphs[self._subgraph]
        if all(operator.name != "CALL_ONCE" for operator in subgraph.operators):
            return  # without loading the operators' definitions
        for index, operator in enumerate(subgraph.operators):
            if operator.name != "CALL_ONCE":
                if has_effect(operator, subgraph):
                    return
            elif not state.layout.called_once.issuperset(operator.called_subgraphs):
                node = bind(operator, index, subgraph.tensors, specializer.model.subgraphs, self._subgraph)
                output_shapes(node)  # refuses one with inputs, which have no values yet
                seconds = limits.MAX_INITIALIZATION_SECONDS
                work = partial(reference.run_node, node, {}, Execution(self._stages.uncompiled, state))
                within(seconds, f"{node} was still running after {seconds:g} s", work)

    def _turn(self) -> Any:
        return nullcontext() if self._turns is None else Holding(self._turns.lock)

    def _summary(self) -> Summary:
        stage = self._prepare()
        regions = [step for step in stage.steps if isinstance(step, Region)] if stage else []
        return Summary(sum(region.executable.arena_bytes for region in regions), self._survey.operators)
