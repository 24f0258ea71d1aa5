"""What a worker does with an input: decode it, run the network, and encode the result. A job pickles."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from nnkiln.graph import Array, BackendError, Error, InputError
from nnkiln.runtime import Network, engine_of
from nnkiln.tools.batch.drawings import drawing_name
from nnkiln.tools.batch.encodings import Encoding, Npy, Parts, Result
from nnkiln.tools.batch.sources import Item, Stamp
from nnkiln.tools.inputs import sound_files, sounds
from nnkiln.tools.inputs.feeding import Window
from nnkiln.tools.inputs.images import Frame
from nnkiln.tools.inputs.ports import Ports
from nnkiln.tools.inputs.reading import decode_inputs, head_of
from nnkiln.tools.inputs.remarks import Remark
from nnkiln.tools.inputs.scaling import Scaling
from nnkiln.tools.outputs import drawing
from nnkiln.tools.outputs.objects import Limits
from nnkiln.tools.outputs.readings import LabelFile, Reading, read_outputs, read_whole


@dataclass(frozen=True)
class Task:
    network: Network
    ports: Ports
    scaling: Scaling | None
    files: Mapping[str, bytes]  # the model's
    labels: LabelFile | None
    top: int | None
    raw: bool  # no classes, only values
    limits: Limits = field(default_factory=Limits)
    draws: bool = False

    def infer(self, item: Item) -> tuple[list[Window], list[str]]:
        """The outputs, and what was done to the input. Raises InputError for whatever is wrong with this one."""
        steps: list[str] = []
        try:
            if engine_of(self.network).survey.is_stateful:  # or a result would depend on its worker's last
                self.network.reset()
            with item.opened() as content:
                given = decode_inputs(content, self.ports, self.scaling, steps)
                return [replace(window, arrays=self.network.run(*window.arrays)) for window in given], steps
        except (BackendError, InputError):
            raise
        except Error as error:
            raise InputError(str(error)) from None
        except MemoryError:
            raise InputError("there is not enough memory for it") from None
        except Exception as error:  # one odd file in a million, whatever a decoder makes of it, must not end the run
            raise InputError(f"{type(error).__name__}: {error}") from None

    def read(self, arrays: Sequence[Array], frame: Frame | None = None) -> tuple[list[Reading], list[str]]:
        return read_outputs(arrays, self.ports.outputs, self.files, self.labels, self.top, self.raw, frame, self.limits)

    def drawn(self, window: Window) -> Image.Image:
        """The input's picture, with what was found."""
        readings = replace(self, raw=False).read(window.arrays, window.frame)[0]
        return drawing.draw(window.frame, readings, self.limits)[0]

    def result(self, windows: Sequence[Window], steps: Sequence[str], as_given: bool) -> Result:
        """With `as_given`, the outputs are neither dequantised nor ranked."""
        remarks = [str(step) for step in steps if isinstance(step, Remark)]
        if as_given:
            return Result(windows, [], [], remarks)
        each = [self.read(window.arrays, window.frame)[0] for window in windows]
        whole = read_whole(windows, lambda means: self.read(means)[0], each) if len(windows) > 1 else each[0]
        return Result(windows, each, whole, remarks)

    def fitting(self, path: str) -> Literal["as it is", "resampled", "in windows"]:
        """How the file serves the model, going by its header."""
        port = self.ports.inputs[0] if len(self.ports.inputs) == 1 else None
        rate, layout = port and port.metadata.sample_rate, port and sounds.layout_of(port.tensor)
        if rate and layout:
            with suppress(InputError), Item(path, path).opened() as stream:
                if not isinstance(stream, np.ndarray) and sound_files.is_sound(head_of(stream)):
                    with sounds.open_recording(stream) as recording:
                        if layout.length and recording.frames * rate / recording.rate >= layout.length + 0.5:
                            return "in windows"
                        return "as it is" if recording.rate == rate else "resampled"
        return "as it is"


@dataclass
class Done:
    """The results of consecutive inputs."""

    stamps: list[Stamp]
    parts: Parts
    failures: list[tuple[str, str]] = field(default_factory=list)  # a name and a problem
    remarks: list[tuple[str, str]] = field(default_factory=list)  # a name, and what was lost or made up
    seconds: float = 0
    drawings: list[tuple[str, bytes]] = field(default_factory=list)  # an input's name, and a file

    @property
    def count(self) -> int:
        return len(self.stamps)

    @property
    def extra_rows(self) -> int:
        """Beyond one for each input."""
        return self.parts[-1].count(b"\n") - self.count


@dataclass(frozen=True)
class Job:
    task: Task
    encoding: Encoding

    def __call__(self, items: Sequence[Item]) -> Done:
        started, encoded, done = time.perf_counter(), [], Done([], ())
        for item in map(Item.stamped, items):
            assert item.stamp
            done.stamps.append(item.stamp)
            try:
                result = self.task.result(*self.task.infer(item), as_given=isinstance(self.encoding, Npy))
                encoded.append(self.encoding.success(item.name, result))
                remarks = [*result.remarks, *self._draw(item.name, result.windows[0], done)]
                done.remarks += [(item.name, "; ".join(remarks))] if remarks else []
            except InputError as error:
                problem = " ".join(str(error).split())
                encoded.append(self.encoding.failure(item.name, problem))
                done.failures.append((item.name, problem))
        done.parts = tuple(b"".join(column) for column in zip(*encoded, strict=True))
        done.seconds = time.perf_counter() - started
        return done

    def _draw(self, name: str, window: Window, done: Done) -> list[str]:
        """Gives a remark if it cannot, as the input's result still holds."""
        if self.task.draws and window.frame and window.frame.source:
            try:
                done.drawings.append((name, drawing.encoded(self.task.drawn(window), drawing_name(Path(name)))))
            except InputError as error:
                return [f"it is not drawn, as {error}"]
        return []
