"""One input's result as the bytes that go in each file: JSON Lines, CSV or NumPy's format.

An encoding is made from a first result, which tells the columns and the shapes.
"""

import csv
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from nnkiln.graph import Array, InputError
from nnkiln.graph.text import spelled_out
from nnkiln.tools.inputs.feeding import Window
from nnkiln.tools.outputs.plain import finite
from nnkiln.tools.outputs.readings import Reading, plain_values

Parts: TypeAlias = tuple[bytes, ...]  # one for each file

_MOST_COLUMNS = 1 << 16
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Result:
    windows: Sequence[Window]  # the outputs as the model gave them: once, or for each window of a long recording
    readings: Sequence[Sequence[Reading]]  # of each window
    whole: Sequence[Reading]
    remarks: Sequence[str]


class Encoding(Protocol):
    def header(self, count: int) -> Parts: ...

    def success(self, name: str, result: Result) -> Parts:
        """Raises InputError if the result does not fit."""

    def failure(self, name: str, problem: str) -> Parts: ...


def files_for(path: Path) -> tuple[Path, ...]:
    """An array has no room for names and errors, so they go beside it."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".npy"):
        raise InputError(f"cannot write {str(path)!r}: its suffix must be .jsonl, .csv or .npy")
    return (path, path.with_suffix(".rows.jsonl")) if path.suffix.lower() == ".npy" else (path,)


def encoding_for(
    path: Path, arrays: Sequence[Array], readings: Sequence[Reading], needs_times: Callable[[], bool]
) -> Encoding:
    """`arrays` and `readings` are of one run. `needs_times` tells whether any input takes several."""
    if path.suffix.lower() == ".csv":
        if objects := next((reading.objects for reading in readings if reading.is_decoded and reading.objects), None):
            return _ObjectsCsv(objects.headings())
        return Csv(arrays, readings, needs_times())
    return Npy(arrays, readings) if path.suffix.lower() == ".npy" else _JsonLines(readings)


def _times(window: Window) -> dict[str, float]:
    return {"start": window.seconds[0], "end": window.seconds[1]} if window.seconds else {}


def _notes(result: Result) -> dict[str, Sequence[str]]:
    return {"notes": result.remarks} if result.remarks else {}


def _json_line(**entry: object) -> bytes:
    try:
        text = json.dumps(entry, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = json.dumps(finite(entry), separators=(",", ":"))
    return text.encode() + b"\n"


def _distinct_names(readings: Sequence[Reading]) -> list[str]:
    names = [reading.port.name for reading in readings]
    is_fit = len(set(names)) == len(names) and all(name and name.isascii() for name in names)
    return names if is_fit else [f"output_{position}" for position in range(len(names))]


class _JsonLines:
    def __init__(self, readings: Sequence[Reading]) -> None:
        self._names = [reading.port.name for reading in readings]

    def header(self, count: int) -> Parts:
        return (b"",)

    def success(self, name: str, result: Result) -> Parts:
        if len(result.windows) == 1:
            return (_json_line(input=name, outputs=self._outputs(result.whole), **_notes(result)),)
        whole = [{"name": r.port.name} | (self._said(r) if r.top else {}) for r in result.whole]
        each = zip(result.windows, result.readings, strict=True)
        windows = [{**_times(window), "outputs": self._outputs(readings)} for window, readings in each]
        return (_json_line(input=name, outputs=whole, windows=windows, **_notes(result)),)

    def failure(self, name: str, problem: str) -> Parts:
        return (_json_line(input=name, error=problem),)

    def _outputs(self, readings: Sequence[Reading]) -> list[dict[str, object]]:
        return [{"name": port} | self._said(r) for port, r in zip(self._names, readings, strict=True)]

    def _said(self, reading: Reading) -> dict[str, object]:
        objects: dict[str, object] = {"objects": [f.plain() for f in reading.objects.found]} if reading.objects else {}
        if reading.is_decoded:
            return objects
        if reading.top:
            return {"top": [list(map(vars, classes)) for classes in reading.top]}
        if reading.shares:
            return {"shares": list(map(vars, reading.shares))}
        return {"values": plain_values(reading.values)} | ({"names": reading.names} if reading.names else {}) | objects


class Csv:
    """One row for each input, or for each window."""

    def __init__(self, arrays: Sequence[Array], readings: Sequence[Reading], has_times: bool) -> None:
        self._shapes = [array.shape for array in arrays]
        self._times = ["start", "end"] if has_times else []
        self._columns = []
        for name, reading in zip(_distinct_names(readings), readings, strict=True):
            self._columns.append(list(self._headings(name, reading)))
        if (width := sum(map(len, self._columns))) > _MOST_COLUMNS:
            raise InputError(
                f"the outputs would take {width:,} columns; write .npy or .jsonl, or ask for --top classes"
            )

    def header(self, count: int) -> Parts:
        return _csv_line(["input", "error", *chain(*self._columns), *self._times])

    def success(self, name: str, result: Result) -> Parts:
        _require_shapes(result, self._shapes)
        if len(result.windows) > 1 and not self._times:
            raise InputError("it takes several windows, which its header did not tell; write .jsonl or .npy")
        return (b"".join(map(partial(self._row, name), result.windows, result.readings)),)

    def failure(self, name: str, problem: str) -> Parts:
        return _csv_line([name, problem, *("" for _ in chain(*self._columns, self._times))])

    def _row(self, name: str, window: Window, readings: Sequence[Reading]) -> bytes:
        cells: list[object] = [name, ""]
        for columns, reading in zip(self._columns, readings, strict=True):
            classes = [entry for item in (*reading.top, reading.shares) for entry in item]
            said = [cell for entry in classes for cell in (entry.index, entry.label, entry.score)]
            if not said:
                flat = reading.values.ravel()
                said = [*(flat.tolist() if flat.dtype.kind == "c" else plain_values(flat)), *reading.names]
            cells += [*said, *[""] * (len(columns) - len(said))]
        return _csv_line([*cells, *(_times(window).get(heading, "") for heading in self._times)])[0]

    def _headings(self, name: str, reading: Reading) -> Iterator[str]:
        if reading.top or reading.shares:
            for item in range(len(reading.top) or 1):
                prefix = f"{name}[{item}]" if len(reading.top) > 1 else name
                for rank in range(1, min(reading.most_classes, reading.values.shape[-1]) + 1):
                    yield from (
                        f"{prefix} {part} {rank}" for part in ("class", "label", "score" if reading.top else "share")
                    )
        else:
            yield from (f"{name}[{at}]" for at in range(reading.values.size))
            yield from (f"{name}[{at}] label" for at in range(len(reading.names)))


class _ObjectsCsv:
    """One row for each object, and an empty one for an input that has none."""

    def __init__(self, headings: Sequence[str]) -> None:
        self._headings = headings

    def header(self, count: int) -> Parts:
        return _csv_line(["input", "error", *self._headings])

    def success(self, name: str, result: Result) -> Parts:
        if (objects := next((reading.objects for reading in result.whole if reading.objects), None)) is None:
            raise InputError("its outputs cannot be decoded as the first's were; only .jsonl can hold both")
        rows = b"".join(_csv_line([name, "", *found.cells()])[0] for found in objects.found)
        return (rows,) if rows else self.failure(name, "")

    def failure(self, name: str, problem: str) -> Parts:
        return _csv_line([name, problem, *[""] * len(self._headings)])


def _csv_line(cells: Iterable[object]) -> Parts:
    stream = io.StringIO()
    csv.writer(stream).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return (stream.getvalue().encode(),)


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless it starts with an apostrophe."""
    text = spelled_out(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


class Npy:
    """One row for each input, or for each window. With several outputs, a row is a record with a field for each."""

    def __init__(self, arrays: Sequence[Array], readings: Sequence[Reading]) -> None:
        if any(array.dtype.hasobject for array in arrays):
            raise InputError("the model gives strings, which do not fit an .npy file; write .jsonl or .csv")
        self._shapes = [array.shape for array in arrays]
        kinds = [(a.dtype, a.shape[1:] if a.shape[:1] == (1,) else a.shape) for a in arrays]
        fields = [(name, *kind) for name, kind in zip(_distinct_names(readings), kinds, strict=True)]
        self._dtype: np.dtype[np.generic] = kinds[0][0] if len(kinds) == 1 else np.dtype(fields)
        self._shape = kinds[0][1] if len(kinds) == 1 else ()
        self.row_bytes = self._dtype.itemsize * math.prod(self._shape)

    def fields(self, rows: bytes) -> list[Array]:
        array = np.frombuffer(rows, self._dtype)
        return [array[field] for field in self._dtype.names] if self._dtype.names else [array]

    def header(self, count: int) -> Parts:
        """NumPy pads it, so that it has one length for any `count`."""
        stream = io.BytesIO()
        described = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False}
        np.lib.format.write_array_header_2_0(stream, described | {"shape": (count, *self._shape)})
        return stream.getvalue(), b""

    def success(self, name: str, result: Result) -> Parts:
        _require_shapes(result, self._shapes)
        rows = b"".join(array.tobytes() for window in result.windows for array in window.arrays)
        return rows, b"".join(_json_line(input=name, **_times(window), **_notes(result)) for window in result.windows)

    def failure(self, name: str, problem: str) -> Parts:
        """The row stays, so that the others keep their places."""
        row = np.zeros(self._shape, self._dtype)
        for part in [row[field] for field in self._dtype.names] if self._dtype.names else [row]:
            part[...] = math.nan if part.dtype.kind in "fc" else 0
        return row.tobytes(), _json_line(input=name, error=problem)


def _require_shapes(result: Result, shapes: Sequence[tuple[int, ...]]) -> None:
    for array, shape in (pair for window in result.windows for pair in zip(window.arrays, shapes, strict=True)):
        if array.shape != shape:
            raise InputError(
                f"it gives {list(array.shape)} where the first gave {list(shape)}; only .jsonl can hold both"
            )
