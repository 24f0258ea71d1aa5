"""What a worker does with an input: decode it, run the network, and encode the result. A job pickles."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.batch.encodings import Encoding, Parts, Result
from nnkiln.batch.sources import Item
from nnkiln.data.inputs import decode_inputs
from nnkiln.data.outputs import LabelFile, read_outputs
from nnkiln.data.ports import Ports
from nnkiln.data.values import Scaling
from nnkiln.graph import BackendError, Error, InputError
from nnkiln.runtime import Network


@dataclass(frozen=True)
class Task:
    network: Network
    ports: Ports
    scaling: Scaling | None
    files: Mapping[str, bytes]  # the model's
    labels: LabelFile | None
    top: int | None
    raw: bool  # no classes, only values

    def infer(self, item: Item) -> tuple[list[np.ndarray], list[str]]:
        """The outputs, and what was done to the input. Raises InputError for whatever is wrong with this one."""
        content = item.fetched().content
        if isinstance(content, InputError):
            raise content
        assert not isinstance(content, str)
        try:
            inputs, steps = decode_inputs(content, self.ports.inputs, self.scaling)
            if self.network._survey.is_stateful:  # or a result would depend on what its worker had before
                self.network.reset()
            return self.network.run(*inputs), steps
        except BackendError:
            raise
        except Error as error:
            raise InputError(str(error)) from None
        except Exception as error:  # one odd file in a million, whatever a decoder makes of it, must not end the run
            raise InputError(f"{type(error).__name__}: {error}") from None

    def read(self, arrays: Sequence[np.ndarray]) -> tuple[Result, list[str]]:
        readings, notes = read_outputs(arrays, self.ports.outputs, self.files, self.labels, self.top, self.raw)
        return Result(arrays, readings), notes


@dataclass(frozen=True)
class Done:
    """The results of consecutive inputs."""

    count: int
    parts: Parts
    failures: list[tuple[str, str]]  # a name and a problem
    seconds: float


@dataclass(frozen=True)
class Job:
    task: Task
    encoding: Encoding

    def __call__(self, items: Sequence[Item]) -> Done:
        started, encoded, failures = time.perf_counter(), [], []
        for item in items:
            try:
                encoded.append(self.encoding.success(item.name, self.task.read(self.task.infer(item)[0])[0]))
            except InputError as error:
                encoded.append(self.encoding.failure(item.name, str(error)))
                failures.append((item.name, str(error)))
        parts = tuple(b"".join(column) for column in zip(*encoded, strict=True))
        return Done(len(items), parts, failures, time.perf_counter() - started)
