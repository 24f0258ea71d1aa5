"""The front door for Python programs: `compile`, and the network that it returns."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nnkiln.formats import Source
from nnkiln.graph import Array, InputError, Model, Quantization, Shape, Tensor
from nnkiln.graph.deadlines import within
from nnkiln.runtime.arguments import arrange, shared_targets, spelled
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.placement import Placement
from nnkiln.runtime.settings import Settings

if TYPE_CHECKING:
    from nnkiln.runtime.profile import Profile


def compile(
    model: Model | Source,
    backend: str = "cpu",
    threads: int | None = None,
    *,
    signature: str | None = None,
    strict: bool = False,
    device: int | str | None = None,
    precision: str = "float32",
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> "Network":
    """Make a model, or the file or bytes of one, ready to run.

    `backend` is "cpu", "c", "opencl" or "reference". `threads` defaults to the fast cores that it may use. `signature`
    picks one of a model's entry points. With `strict`, an operator that the back end lacks is an error; without, it
    runs on another, with a warning. `shapes` names inputs, and asks for code that is made for these shapes of them
    rather than for those in the file.

    For "opencl", `device` is a device's number or a part of its name, by default a GPU's. A `precision` of "float16"
    lets float convolutions and matrix products use half precision.
    """
    return Network(Engine(SharedCode(model, Settings(backend, threads, strict, device, precision)), signature, shapes))


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a network, with its shape at the input sizes that the network was compiled for."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None
    _spelled: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._spelled


def _info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tensor.name, tensor.shape, tensor.dtype.numpy, tensor.quantization, spelled(tensor))


def _timed(timeout: float | None) -> Callable[[Callable[[], Any]], Any]:
    """A function that does some work within `timeout`."""
    if timeout is None:
        return lambda work: work()
    if not (isinstance(timeout, int | float | np.integer | np.floating) and timeout >= 0):
        raise InputError(f"`timeout` must be a number of seconds or None, not {timeout!r}")
    seconds = float(min(timeout, threading.TIMEOUT_MAX))
    return partial(within, seconds, f"the run was not done after its timeout of {seconds:g} s")


class Network:
    """A compiled model, as `nnkiln.compile` returns it. Several threads may use one at once."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(self, engine: Engine) -> None:
        engine.prepare()
        self._engine = engine
        self.inputs, self.outputs = tuple(map(_info, engine.inputs)), tuple(map(_info, engine.outputs))

    def run(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        timeout: float | None = None,
        observe: Callable[[str, Array], object] | None = None,
        **named: Any,
    ) -> list[Array]:
        """Run once, and return the outputs in the model's order: new arrays, or those of `out`.

        NumPy and DLPack arrays are used in place.

        Inputs go by position, by keyword, or as one dict by name. Their sizes may differ from the model's wherever its
        operators allow; all other sizes share one more compile. A call that is not done after `timeout` seconds,
        compiling included, ends with an ExecutionError that is also a TimeoutError.

        `observe` is called with the name and the array of each tensor that the run computed, in the operators' order.
        """
        engine = self._engine
        if timeout is None and observe is None:
            if not named and (outputs := engine.direct(inputs, out)) is not None:
                return outputs
            return engine.run(arrange(engine.inputs, engine.positions, inputs, named), shared_targets(out))
        if not (observe is None or callable(observe)):
            if "observe" not in engine.positions:
                raise InputError(f"`observe` must be a function of a name and an array, not {observe!r:.60}")
            named, observe = {**named, "observe": observe}, None
        timed, arrays = _timed(timeout), arrange(engine.inputs, engine.positions, inputs, named)
        if observe is None:
            return cast("list[Array]", timed(partial(engine.run, arrays, shared_targets(out))))
        from nnkiln.runtime.observing import observed

        return observed(engine, arrays, shared_targets(out), observe, timed)

    def profile(self, /, *inputs: Any, runs: int | None = None, **named: Any) -> "Profile":
        """Time each kernel over `runs` runs, by default as many as half a second allows. The state does not move."""
        from nnkiln.runtime.profiler import profile

        engine = self._engine
        return profile(engine, arrange(engine.inputs, engine.positions, inputs, named), runs)

    @property
    def placement(self) -> list[Placement]:
        """Where each operator of the model runs. One that was folded away counts as on the chosen back end."""
        return self._engine.placement

    def reset(self) -> None:
        """Put the state back to the start, also for the networks of other signatures that share it."""
        self._engine.reset()

    def clone(self) -> "Network":
        """A network with the same code and weights, and its own copy of the state as it is now."""
        twin = object.__new__(Network)
        vars(twin).update(vars(self), _engine=self._engine.clone())
        return twin

    def signature(self, key: str) -> "Network":
        """The network of another of the model's signatures, which shares this one's variables."""
        return Network(Engine(self._engine.code, key, sibling=self._engine))

    def __reduce__(self) -> tuple[Any, ...]:
        from nnkiln.runtime.pickling import reduced

        return reduced(self._engine, Network)

    def __repr__(self) -> str:
        ends = (", ".join(f"{info.name!r} {info}" for info in infos) for infos in (self.inputs, self.outputs))
        return "<nnkiln.Network: {} -> {}>".format(*ends)


def engine_of(network: Network) -> Engine:
    """For nnkiln's own tools. Users are promised nothing about it."""
    return network._engine
