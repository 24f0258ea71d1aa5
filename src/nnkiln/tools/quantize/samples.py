"""A user's samples: checked, and kept in a file, so that they can be gone through often in constant memory."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

import numpy as np

from nnkiln.graph import Array, InputError, Tensor
from nnkiln.runtime.arguments import arrange
from nnkiln.runtime.engine import Engine
from nnkiln.tools.batch.sources import Source
from nnkiln.tools.inputs.ports import Ports
from nnkiln.tools.inputs.reading import decode_inputs
from nnkiln.tools.inputs.scaling import Scaling, Unstated

FEWEST, ADVISED = 4, 50
_ONE_IN, _MOST_HELD_BACK = 5, 64
_MOST_NAMED = 5  # files that were skipped


class Samples:
    """For one entry point. `calibration` and `held_back` are positions."""

    def __init__(self, given: Iterable[Any], engine: Engine, file: IO[bytes]) -> None:
        self.engine, self._file, self._offsets = engine, file, list[int]()
        first: list[Array] = []
        varies, is_flat = np.zeros(len(engine.inputs), bool), True
        for sample in given:
            arrays = self._checked(sample)
            first = first or [array.copy() for array in arrays]
            varies |= [known or not np.array_equal(x, y) for known, x, y in zip(varies, first, arrays, strict=True)]
            is_flat = is_flat and all(x.size > 1 and (x == x.flat[0]).all() for x in arrays)
            self._offsets.append(file.seek(0, 2))
            pickle.dump(arrays, file, pickle.HIGHEST_PROTOCOL)
        count, advice = len(self._offsets), f"give at least {ADVISED} that are like the model's real inputs"
        if count < FEWEST:
            raise InputError(f"{count} sample(s) are far too few to calibrate on and to test on; {advice}")
        if is_flat or not varies.any():
            problem = "each sample is constant" if is_flat else f"all {count:,} samples are the same"
            raise InputError(f"{problem}, which tells nothing of the model's ranges; {advice}")
        self.notes = [f"{count} samples are few, so other inputs may fare worse; {advice}"] * (count < ADVISED)
        stuck = (x for x, does in zip(engine.inputs, varies, strict=True) if x.dtype.is_float and not does)
        self.notes += [f"input {x} is the same in all samples, so only that value is calibrated" for x in stuck]
        held = min(max(count // _ONE_IN, 1), _MOST_HELD_BACK)
        # A model with state gets two unbroken streams.
        self.held_back = list(range(count - held, count)) if engine.survey.is_stateful else spread(range(count), held)
        self.calibration = sorted(set(range(count)).difference(self.held_back))

    def __getitem__(self, position: int) -> list[Array]:
        self._file.seek(self._offsets[position])
        arrays: list[Array] = pickle.load(self._file)
        return arrays

    def _checked(self, sample: Any) -> list[Array]:
        inputs, name = self.engine.inputs, f"sample {len(self._offsets)}"
        is_listed = (
            isinstance(sample, list) and len(sample) == len(inputs) and (len(inputs) > 1 or hasattr(sample[0], "shape"))
        )
        given = sample if is_listed or isinstance(sample, tuple) else [sample]
        if len(given) == len(inputs):
            given = list(map(_with_batch_axis, given, inputs))
        try:
            arrays = arrange(inputs, self.engine.positions, given, {})
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        for tensor, array in zip(inputs, arrays, strict=True):
            if not _is_finite(array):
                raise InputError(f"{name} is not finite: input {tensor.name!r} has a NaN or an infinity; leave it out")
        return arrays


def spread(positions: Sequence[int], most: int) -> list[int]:
    count = min(most, len(positions))
    return [positions[(2 * at + 1) * len(positions) // (2 * count)] for at in range(count)]


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _with_batch_axis(x: Any, like: Tensor) -> Any:
    """The rows of one large array lack it."""
    return x[None] if isinstance(x, np.ndarray) and x.ndim + 1 == like.rank and like.shape[0] == 1 else x


def from_files(
    source: Source, ports: Ports, scaling: Scaling | None, limit: int, notes: list[str]
) -> Iterator[tuple[Array, ...]]:
    """As `batch` reads them. Each window of a recording is a sample. What cannot be used is skipped, with a note."""
    positions, problems, count = spread(range(len(source)), limit), list[str](), 0
    if len(positions) < len(source):
        notes.append(f"{limit:,} of the {len(source):,} inputs are used, evenly spread")
    for at, position in enumerate(positions):
        (item,), steps, before = source.items(position, position + 1), list[str](), count
        try:
            with item.opened() as content:
                share = (limit - count) // (len(positions) - at)
                for window in islice(decode_inputs(content, ports, scaling, steps), share):
                    if not all(map(_is_finite, window.arrays)):
                        raise InputError("it is not finite, as it has a NaN or an infinity")
                    count += 1
                    yield tuple(window.arrays)
        except Unstated as error:
            raise InputError(f"cannot use {item.name!r}: {error}") from None
        except InputError as error:
            problems.append(f"{item.name!r}: {error}")
        else:
            notes += [f"{item.name}, as an example: {'; '.join(steps)}"] if steps and not before else []
    if problems and count < FEWEST:
        raise InputError(
            f"{len(problems):,} of the {len(positions):,} input(s) cannot be used; the first is {problems[0]}"
        )
    notes += [f"skipped {problem}" for problem in problems[:_MOST_NAMED]]
    notes += [f"skipped {len(problems) - _MOST_NAMED:,} more"] * (len(problems) > _MOST_NAMED)
