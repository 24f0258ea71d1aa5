"""What a model's outputs say, in terms of its labels."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.graph import Array, InputError
from nnkiln.tools.inputs.feeding import Window
from nnkiln.tools.inputs.files import blaming
from nnkiln.tools.inputs.images import Frame
from nnkiln.tools.inputs.ports import Port
from nnkiln.tools.inputs.ultralytics import Yolo
from nnkiln.tools.inputs.values import real_values
from nnkiln.tools.outputs import tensorflow, yolo
from nnkiln.tools.outputs.labels import parse_labels
from nnkiln.tools.outputs.objects import MOST_OBJECTS, Limits, Objects

_DEFAULT_TOP = 5


@dataclass(frozen=True)
class Class:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Reading:
    port: Port
    values: Array  # dequantised
    top: list[list[Class]] = field(default_factory=list)  # of scores: the best classes of each item of the batch
    shares: list[Class] = field(default_factory=list)  # of a map of scores: the share of places that each class wins
    names: list[str] = field(default_factory=list)  # of class numbers: the label of each
    most_classes: int = 0  # that were asked for
    objects: Objects | None = None  # that the model found, with the output that has their places
    is_decoded: bool = False  # its values say nothing until they are decoded, as they have been


@dataclass(frozen=True)
class LabelFile:
    path: Path
    contents: bytes
    is_embedded: bool = False

    @staticmethod
    def read(path: Path) -> "LabelFile":
        with _blaming_labels(path):
            return LabelFile(path, path.read_bytes())


def _blaming_labels(path: Path) -> AbstractContextManager[None]:
    return blaming(f"cannot use {str(path)!r} as labels")


def plain_values(values: Array) -> Any:
    """Nested lists. Bytes become text, and a complex number a pair."""
    if values.dtype.hasobject:
        return np.char.decode(values.astype(np.bytes_), "utf-8", "backslashreplace").tolist()
    return (np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values).tolist()


def read_outputs(
    arrays: Sequence[Array],
    ports: Sequence[Port],
    files: Mapping[str, bytes],
    labels: LabelFile | None,
    top: int | None,
    raw: bool = False,
    frame: Frame | None = None,
    limits: Limits = Limits(),  # noqa: B008 (it is frozen)
) -> tuple[list[Reading], list[str]]:
    """Labels come from the file `labels`, or else from the model's embedded `files`. With `raw`, none are used.

    With a `frame`, the objects in that picture are read too.
    """
    readings = [Reading(port, real_values(array, port.tensor)) for port, array in zip(ports, arrays, strict=True)]
    if raw:
        return readings, []
    described = ports[0].yolo if ports else None
    if described and (described.finds_objects or described.task not in ("", "classify", "semantic")):
        return _read_yolo(readings, described, files, labels, frame, limits, top or MOST_OBJECTS)
    values = [reading.values for reading in readings]
    if frame and not labels and (found := tensorflow.poses(values, frame, limits, top or MOST_OBJECTS)):
        return [replace(readings[0], objects=found[1])], []
    is_detector = any(port.holds_classes for port in ports)
    readings, notes = _read_classes(readings, files, labels, None if is_detector and frame else top)
    names = [reading.names for reading in readings]
    if frame and is_detector and (found := tensorflow.detections(values, names, frame, limits, top or MOST_OBJECTS)):
        readings[found[0]] = replace(readings[found[0]], objects=found[1])
    return readings, notes


def _read_yolo(
    readings: list[Reading],
    described: Yolo,
    files: Mapping[str, bytes],
    labels: LabelFile | None,
    frame: Frame | None,
    limits: Limits,
    most: int,
) -> tuple[list[Reading], list[str]]:
    names: dict[int, str] = {}
    try:
        file = labels or LabelFile(Path(described.file), files[described.file])
        with _blaming_labels(file.path):
            names, remarks = parse_labels(file.contents, described.classes, file.path.name)
        notes = [f"{file.path.name}: {remark}" for remark in remarks]
    except InputError as error:
        if labels:
            raise
        notes = [str(error)]
    values = [reading.values for reading in readings]
    if not (
        frame and described.finds_objects and (found := yolo.decode(described, values, frame, names, limits, most))
    ):
        return readings, [*notes, f"the outputs are not decoded, as {described.file} tells of no form that they have"]
    position, objects = found
    return [
        replace(r, objects=objects if at == position else None, is_decoded=True) for at, r in enumerate(readings)
    ], notes


def _read_classes(
    readings: list[Reading], files: Mapping[str, bytes], labels: LabelFile | None, top: int | None
) -> tuple[list[Reading], list[str]]:
    ports = [reading.port for reading in readings]
    embedded = {
        i: name for i, port in enumerate(ports) if (name := port.metadata.axis_labels or port.metadata.value_labels)
    }
    scores = [i for i, reading in enumerate(readings) if _class_count(reading)]
    if labels is not None:
        with _blaming_labels(labels.path):
            numbers = [i for i, port in enumerate(ports) if port.holds_classes]
            position, reading, notes = _first_fitting(readings, list(embedded) or numbers or scores, labels, top)
        readings[position] = reading
        return readings, [f"{labels.path.name}: {note}" for note in notes]
    notes = []
    for position, name in embedded.items():
        file = LabelFile(Path(name), files[name], is_embedded=True)
        try:
            readings[position], remarks = _labelled(readings[position], file, top)
        except InputError as error:  # the user did not ask for them, and cannot mend them
            remarks = [f"not used, as {error}"]
        notes += [f"the model's {name}: {remark}" for remark in remarks]
    if top is not None:
        for position in set(scores) - set(embedded):
            readings[position] = _ranked(readings[position], {}, top)
    return readings, notes


def read_whole(
    windows: Sequence[Window], read: Callable[[Sequence[Array]], list[Reading]], each: Sequence[Sequence[Reading]]
) -> list[Reading]:
    """Of a long recording: for each output with classes, the best by their mean score over its time. Others are empty.

    `each` has what `read` gave for each window.
    """
    weights = [end - start for start, end in (window.seconds or (0, 1) for window in windows)]
    columns = list(zip(*(window.arrays for window in windows), strict=True))
    have_mean = [
        bool(r.top) and len({a.shape for a in column}) == 1 for r, column in zip(each[0], columns, strict=True)
    ]
    with np.errstate(all="ignore"):
        means = [np.average(c, 0, weights) if has else c[0] for c, has in zip(columns, have_mean, strict=True)]
    return [r if has else Reading(r.port, np.empty(0)) for r, has in zip(read(means), have_mean, strict=True)]


def _class_count(reading: Reading) -> int:
    """0 for an output that cannot be classes' scores."""
    values = reading.values
    return values.shape[-1] if values.ndim and values.size and values.dtype.kind in "iuf" else 0


def _first_fitting(
    readings: Sequence[Reading], positions: Sequence[int], labels: LabelFile, top: int | None
) -> tuple[int, Reading, list[str]]:
    fits, errors = [], []
    for position in positions:
        try:
            fits.append((position, *_labelled(readings[position], labels, top)))
        except InputError as error:
            errors.append(error)
    if not fits:
        raise errors[0] if errors else InputError("no output of the model holds scores of classes")
    return min(fits, key=lambda fit: len(fit[2]))  # one that the labels fit without adjustment


def _labelled(reading: Reading, file: LabelFile, top: int | None) -> tuple[Reading, list[str]]:
    if reading.port.holds_classes and reading.values.dtype.kind in "iuf":
        # A model's own file goes by the numbers, and may name fewer classes than the detector has room for.
        labels, notes = parse_labels(file.contents, None if file.is_embedded else reading.port.classes, file.path.name)
        names = [labels.get(value, "") for value in reading.values.reshape(-1).tolist()]
        return Reading(reading.port, reading.values, names=names), notes
    if not (classes := _class_count(reading)):
        raise InputError(f"the output {reading.port} holds no scores of classes")
    labels, notes = parse_labels(file.contents, classes, file.path.name)
    return _ranked(reading, labels, top or _DEFAULT_TOP), notes


def _ranked(reading: Reading, labels: Mapping[int, str], top: int) -> Reading:
    def best(scores: Array) -> list[Class]:
        order = np.argsort(-scores.astype(np.float64), kind="stable")[:top].tolist()
        return [Class(index, labels.get(index, ""), float(scores[index])) for index in order]

    values = reading.values
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == (len(values) if values.ndim > 1 else 1):
        return Reading(reading.port, values, top=[best(row) for row in rows], most_classes=top)
    wins = np.bincount(rows.argmax(axis=1), minlength=rows.shape[1]) / len(rows)
    return Reading(reading.port, values, shares=[entry for entry in best(wins) if entry.score], most_classes=top)
