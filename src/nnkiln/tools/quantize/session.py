"""One quantisation from start to end: it runs the float model and the candidates, and keeps what it has measured."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import numpy as np

from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.graph import Array, DType, InputError, Model, ModelError, Tensor
from nnkiln.graph.model import require_whole, usable_signatures
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings
from nnkiln.tools.quantize import pictures
from nnkiln.tools.quantize.errors import Distance, worst
from nnkiln.tools.quantize.samples import Samples, spread
from nnkiln.transform.exposing import inner_tensors, with_more_outputs
from nnkiln.transform.quantizing.kinds import ACTIVATION_TYPES, Scheme
from nnkiln.transform.quantizing.layers import LAYERS
from nnkiln.transform.quantizing.plans import Place, Raised
from nnkiln.transform.quantizing.probing import probe
from nnkiln.transform.quantizing.quantizer import Quantizer
from nnkiln.transform.quantizing.ranges import codes_of

Progress: TypeAlias = Callable[[str, int, int], object]  # a stage's name, and its steps: done, and in all or 0
Ends: TypeAlias = Literal["float32", "int8", "uint8", "int16"]
_T = TypeVar("_T")

_SCHEME_FOR = {"int8": "int8", "uint8": "int8", "int16": "int16x8"}
_PROBED_ELEMENTS = 1 << 31  # that all the runs for the layers' costs may compute
_FEWEST_PROBED, _MOST_PROBED = 2, 32


class Session(ExitStack):
    """Samples and trial code live in a folder of its own, which goes when it is closed."""

    def __init__(
        self, model: Model, scheme: Scheme, io: Ends, uniform: bool, threads: int | None, progress: Progress | None
    ) -> None:
        super().__init__()
        if scheme not in get_args(Scheme):
            raise InputError(f"there is no scheme {scheme!r}; choose from {', '.join(get_args(Scheme))}")
        if io not in get_args(Ends):
            raise InputError(f"inputs and outputs cannot be {io!r}; choose from {', '.join(get_args(Ends))}")
        if _SCHEME_FOR.get(io, scheme) != scheme:
            raise InputError(f"{io} inputs and outputs go with the scheme {_SCHEME_FOR[io]}, not with {scheme}")
        require_whole(model)
        self.model, self._settings, self._progress = model, Settings(threads=threads), progress
        self.samples: list[Samples] = []  # for each entry point that has some
        self.notes: list[str] = []
        self._folder = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="nnkiln-", ignore_cleanup_errors=True))
        )
        try:
            self.float_code = self.compiled(model)
            for key in (None, *(signature.key for signature in usable_signatures(model) if signature.subgraph)):
                Engine(self.float_code, key)  # what follows counts on checked operators
            self.quantizer = Quantizer(model, scheme, DType[io.upper()], uniform)
            self._require_floats()
        except BaseException:
            self.close()
            raise

    def _require_floats(self) -> None:
        studies = self.quantizer.studies
        weights = [s.graph.tensors[op.inputs[1]] for s in studies for op in s.graph.operators if op.name in LAYERS]
        if any(tensor.dtype.is_integer for tensor in weights) and not any(study.layers for study in studies):
            raise ModelError("the model is quantised already; start from its float or float16 form")

    def compiled(self, model: Model) -> SharedCode:
        return SharedCode(model, self._settings, self._folder / "cache")

    def counted(self, stage: str, steps: Iterable[_T], total: int = 0) -> Iterator[_T]:
        total = len(steps) if isinstance(steps, Sized) else total
        self.tell(stage, 0, total)
        for done, step in enumerate(steps, 1):
            yield step
            self.tell(stage, done, total)

    def tell(self, stage: str, done: int, total: int) -> None:
        if self._progress:
            self._progress(stage, done, total)

    def calibrate(self, given: Mapping[str | None, Iterable[Any]]) -> None:
        """`given` has the samples of each signature."""
        scheme = self.quantizer.scheme
        if scheme in ACTIVATION_TYPES and not given:
            raise InputError(
                f"the scheme {scheme} needs samples to find its ranges; dynamic, int4 and float16 need none"
            )
        for key, samples in given.items():
            engine = Engine(self.float_code, key)
            if any(each.engine.index == engine.index for each in self.samples):
                raise InputError(f"signature {key!r} is the same graph as another that has samples; give them once")
            file = self.enter_context((self._folder / f"samples{engine.index}").open("w+b"))
            kept = Samples(self.counted("reading", samples), engine, file)
            self.samples.append(kept)
            self.notes += kept.notes
            if scheme != "float16":
                self._observe(engine, map(kept.__getitem__, kept.calibration), len(kept.calibration))
        if (
            scheme == "int4"
            and not given
            and len(self.model.subgraphs) == 1
            and (port := pictures.picture_input(self.model))
        ):
            self._observe(Engine(self.float_code), pictures.pictures_for(port), pictures.COUNT)

    def _observe(self, entry: Engine, samples: Iterable[list[Array]], count: int) -> None:
        model, index, scheme = self.quantizer.model, entry.index, self.quantizer.scheme
        study, inner = self.quantizer.studies[index], inner_tensors(model, index)
        if any(index in op.called_subgraphs for graph in model.subgraphs for op in graph.operators):
            return
        wanted = study.watch(count, scheme in ACTIVATION_TYPES)
        more = sorted(set(inner).intersection(wanted))
        engine = Engine(self.compiled(with_more_outputs(model, index, more)), entry.signature)
        numbers, shapes, reused = (*study.graph.inputs, *study.graph.outputs, *more), None, None
        with np.errstate(all="ignore"):
            for arrays in self.counted("calibrating", samples, count):
                outputs = engine.run(arrays, reused if shapes == [x.shape for x in arrays] else None)
                if shapes is None and not engine.code.stages.by_value(index):
                    shapes = [x.shape for x in arrays]
                    if not engine.stage(shapes, arrays).unresolved:  # new arrays would cost more than the run
                        reused = [aligned_zeros(y.shape, y.dtype) if y.dtype.kind == "f" else y for y in outputs]
                study.observe(dict(zip(numbers, (*arrays, *outputs), strict=True)))
            self.tell("equalising", 0, 0)
            study.conclude(scheme)

    def quantized(self, raised: Raised) -> Model:
        return self.quantizer.quantized(raised, partial(self.tell, "rounding"))

    def distances(self, code: SharedCode, samples: Samples, positions: Iterable[int]) -> list[Distance]:
        """For each output."""
        exact, rough = samples.engine, Engine(code, samples.engine.signature)
        distances = [Distance() for _ in exact.outputs]
        exact.reset()
        for arrays in map(samples.__getitem__, positions):
            outputs = map(_real, rough.run(fitted(arrays, rough)), rough.outputs, exact.outputs)
            for distance, actual, expected in zip(distances, outputs, exact.run(arrays), strict=True):
                distance.add(actual, expected)
        return distances

    @cached_property
    def costs(self) -> dict[Place, float]:
        """The outputs' error with only that operator quantised, on a few samples of the calibration."""
        return {place: cost for samples in self.samples for place, cost in self._costs_in(samples)}

    def _costs_in(self, samples: Samples) -> Iterator[tuple[Place, float]]:
        index = samples.engine.index
        model, listed = probe(self.quantizer, index)
        if not listed:
            return
        engine = Engine(self.compiled(model), samples.engine.signature)
        elements = sum(tensor.size for tensor in model.subgraphs[index].tensors) * len(listed)
        count = min(max(_PROBED_ELEMENTS // max(elements, 1), _FEWEST_PROBED), _MOST_PROBED)
        positions = samples.calibration[:count] if engine.survey.is_stateful else spread(samples.calibration, count)

        def outputs(switches: Array) -> Iterator[list[Array]]:
            engine.reset()
            return (engine.run([*samples[position], switches]) for position in positions)

        expected = list(outputs(np.zeros(len(listed), bool)))
        for operator in self.counted("weighing layers", listed):
            distances = [Distance() for _ in engine.outputs]
            for pairs in zip(outputs(np.equal(listed, operator)), expected, strict=True):
                for distance, y, x in zip(distances, *pairs, strict=True):
                    distance.add(y, x)
            yield (index, operator), worst(distances)


def fitted(arrays: Sequence[Array], engine: Engine) -> list[Array]:
    """Float samples for inputs that have become integers."""
    return [
        codes_of(x, like.dtype, like.quantization).astype(like.dtype.numpy)
        if like.quantization and x.dtype != like.dtype.numpy
        else x
        for x, like in zip(arrays, engine.inputs, strict=True)
    ]


def _real(y: Array, form: Tensor, original: Tensor) -> Array:
    return y if form.dtype is original.dtype else (y.astype(np.float32) - form.zero_point) * np.float32(form.scale)
