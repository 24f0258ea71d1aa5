"""The arrays of each run that a model's inputs make: one, or one for each window of a long recording."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

import numpy as np

from nnkiln.graph import Array, InputError
from nnkiln.tools.inputs import sounds
from nnkiln.tools.inputs.images import Frame
from nnkiln.tools.inputs.ports import Port, Ports
from nnkiln.tools.inputs.remarks import Remark
from nnkiln.tools.inputs.scaling import Scaling
from nnkiln.tools.inputs.values import from_samples

Blame = Callable[[], AbstractContextManager[None]]  # names the file in an error


@dataclass(frozen=True)
class Window:
    arrays: list[Array]  # inputs, or the outputs that they gave
    seconds: tuple[float, float] | None = None  # its start and its end, if there are several windows
    frame: Frame | None = None  # of the first input that is a picture


@dataclass(frozen=True)
class Fixed:
    """An input that is the same in each window."""

    array: Array
    steps: list[str]
    frame: Frame | None = None


@dataclass
class Playing:
    """A recording for one input. Its steps are whole once all its windows have been taken."""

    recording: sounds.Recording
    layout: sounds.Layout
    port: Port
    scaling: Scaling | None
    blame: Blame
    steps: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.port.metadata.sample_rate:
            raise sounds.rate_needed(self.recording.rate)
        self.rate = self.port.metadata.sample_rate

    def windows(self) -> Iterator[tuple[Array, float, float]]:
        """Each array, with its start and its end in seconds."""
        recording, position, count, clipped, storing = self.recording, 0, 0, 0, list[str]()
        with self.blame():
            for count, samples in enumerate(recording.windows(self.layout, self.rate), 1):  # noqa: B007
                array, steps = self._stored(samples)
                storing = [step for step in steps if not isinstance(step, Remark)]
                clipped += len(storing) < len(steps)
                yield array, position / self.rate, (position + len(samples)) / self.rate
                position += len(samples)
            if not count:
                raise InputError(f"it is shorter than one sample at {self.rate:,} Hz")
        self.steps.append(f"{recording.frames_read:,} samples at {recording.rate:,} Hz")
        if sign := recording.sign_of_a_cut:
            self.steps.append(Remark(f"truncated or damaged, as {sign}"))
        if recording.channels != self.layout.channels:
            self.steps.append(f"mixed from {recording.channels} channel(s) to {self.layout.channels}")
        if recording.rate != self.rate:
            self.steps.append(f"resampled to {self.rate:,} Hz")
        length = self.layout.length or position
        if count > 1:
            last = ", the last padded with silence" if position % length else ""
            self.steps.append(f"run in {count:,} windows of {length / self.rate:g} s{last}")
        elif position < length:
            self.steps.append(Remark(f"padded with silence from {position:,} samples to {length:,}"))
        self.steps += storing
        if clipped:
            self.steps.append(Remark(f"clipped to the input's range in {clipped:,} of {count:,} window(s)"))

    def silence(self) -> Array:
        if self.layout.length is None:
            raise InputError(f"{self.port} takes a recording whole, while another input takes one in windows")
        return self._stored(np.zeros((0, self.layout.channels)))[0]

    def _stored(self, samples: Array) -> tuple[Array, list[str]]:
        padded = np.pad(samples, ((0, (self.layout.length or len(samples)) - len(samples)), (0, 0)))
        return from_samples(self.layout.arranged(padded), self.port.tensor, self.scaling)


def windows_of(feeds: Sequence[Fixed | Playing], ports: Ports) -> Iterator[Window]:
    """Several recordings keep in step, and silence follows the shorter."""
    playing = [feed for feed in feeds if isinstance(feed, Playing)]
    if not playing:
        fixed = [feed for feed in feeds if isinstance(feed, Fixed)]
        frames = sorted((feed.frame for feed in fixed if feed.frame), key=lambda frame: frame.source is None)
        yield Window([feed.array for feed in fixed], frame=frames[0] if frames else None)
        return
    moments = zip_longest(*(feed.windows() for feed in playing))
    first = list(islice(moments, 2))
    if len(first) > 1:
        _check_repeatable(feeds, ports)
    for moment in chain(first, moments):
        heard = iter([part[0] if part else feed.silence() for part, feed in zip(moment, playing, strict=True)])
        arrays = [feed.array if isinstance(feed, Fixed) else next(heard) for feed in feeds]
        yield Window(arrays, max(part[1:] for part in moment if part) if len(first) > 1 else None)


def _check_repeatable(feeds: Sequence[Fixed | Playing], ports: Ports) -> None:
    lengths = {(feed.layout.length or 0) / feed.rate for feed in feeds if isinstance(feed, Playing)}
    if len(lengths) > 1:
        raise InputError(
            "a recording is longer than its input, and the inputs' windows differ in length; cut them to fit"
        )
    given = {(port.tensor.dtype, port.tensor.shape) for port in ports.outputs}
    for feed, port in zip(feeds, ports.inputs, strict=True):
        if isinstance(feed, Fixed) and port.tensor.size > 1 and (port.tensor.dtype, port.tensor.shape) in given:
            raise InputError(
                f"the recording is longer than the model's input, and {port} may be a state that an output must hand "
                "on to the next window; loop over the windows in Python"
            )
