"""One input's result as the bytes that go in each file: JSON Lines, CSV or NumPy's format.

An encoding is made from a first result, which tells the columns and the shapes.
"""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from nnkiln.data.outputs import Reading, plain_values
from nnkiln.data.plain import finite
from nnkiln.graph import Array, InputError
from nnkiln.graph.text import spelled_out

Parts: TypeAlias = tuple[bytes, ...]  # one for each file

_MOST_COLUMNS = 1 << 16
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Result:
    arrays: Sequence[Array]  # as the model gave them
    readings: Sequence[Reading]


class Encoding(Protocol):
    def header(self, count: int) -> Parts: ...

    def success(self, name: str, result: Result) -> Parts:
        """Raises InputError if the result does not fit."""

    def failure(self, name: str, problem: str) -> Parts: ...


def files_for(path: Path) -> tuple[Path, ...]:
    """An array has no room for names and errors, so they go beside it."""
    if path.suffix.lower() not in _ENCODINGS:
        raise InputError(f"cannot write {str(path)!r}: its suffix must be .jsonl, .csv or .npy")
    return (path, path.with_suffix(".rows.jsonl")) if path.suffix.lower() == ".npy" else (path,)


def encoding_for(path: Path, first: Result) -> Encoding:
    return _ENCODINGS[path.suffix.lower()](first)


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
    def __init__(self, first: Result) -> None:
        self._names = [reading.port.name for reading in first.readings]

    def header(self, count: int) -> Parts:
        return (b"",)

    def success(self, name: str, result: Result) -> Parts:
        outputs = [{"name": port} | self._said(r) for port, r in zip(self._names, result.readings, strict=True)]
        return (_json_line(input=name, outputs=outputs),)

    def failure(self, name: str, problem: str) -> Parts:
        return (_json_line(input=name, error=problem),)

    def _said(self, reading: Reading) -> dict[str, object]:
        if reading.top:
            return {"top": [list(map(vars, classes)) for classes in reading.top]}
        if reading.shares:
            return {"shares": list(map(vars, reading.shares))}
        return {"values": plain_values(reading.values)} | ({"names": reading.names} if reading.names else {})


class _Csv:
    def __init__(self, first: Result) -> None:
        self._shapes = [array.shape for array in first.arrays]
        self._columns = []
        for name, reading in zip(_distinct_names(first.readings), first.readings, strict=True):
            self._columns.append(list(self._headings(name, reading)))
        if (width := sum(map(len, self._columns))) > _MOST_COLUMNS:
            raise InputError(
                f"the outputs would take {width:,} columns; write .npy or .jsonl, or ask for --top classes"
            )

    def header(self, count: int) -> Parts:
        return self._line(["input", "error", *(heading for columns in self._columns for heading in columns)])

    def success(self, name: str, result: Result) -> Parts:
        _require_shapes(result, self._shapes)
        cells: list[object] = [name, ""]
        for columns, reading in zip(self._columns, result.readings, strict=True):
            classes = [entry for item in (*reading.top, reading.shares) for entry in item]
            said = [cell for entry in classes for cell in (entry.index, entry.label, entry.score)]
            if not said:
                flat = reading.values.ravel()
                said = [*(flat.tolist() if flat.dtype.kind == "c" else plain_values(flat)), *reading.names]
            cells += [*said, *[""] * (len(columns) - len(said))]
        return self._line(cells)

    def failure(self, name: str, problem: str) -> Parts:
        return self._line([name, problem, *("" for columns in self._columns for _ in columns)])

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

    def _line(self, cells: Iterable[object]) -> Parts:
        stream = io.StringIO()
        csv.writer(stream).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
        return (stream.getvalue().encode(),)


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless it starts with an apostrophe."""
    text = spelled_out(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


class _Npy:
    """One row for each input. With several outputs, a row is a record with a field for each."""

    def __init__(self, first: Result) -> None:
        if any(array.dtype.hasobject for array in first.arrays):
            raise InputError("the model gives strings, which do not fit an .npy file; write .jsonl or .csv")
        self._shapes = [array.shape for array in first.arrays]
        kinds = [(a.dtype, a.shape[1:] if a.shape[:1] == (1,) else a.shape) for a in first.arrays]
        fields = [(name, *kind) for name, kind in zip(_distinct_names(first.readings), kinds, strict=True)]
        self._dtype: np.dtype[np.generic] = kinds[0][0] if len(kinds) == 1 else np.dtype(fields)
        self._shape = kinds[0][1] if len(kinds) == 1 else ()

    def header(self, count: int) -> Parts:
        stream = io.BytesIO()
        described = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False}
        np.lib.format.write_array_header_2_0(stream, described | {"shape": (count, *self._shape)})
        return stream.getvalue(), b""

    def success(self, name: str, result: Result) -> Parts:
        _require_shapes(result, self._shapes)
        return b"".join(array.tobytes() for array in result.arrays), _json_line(input=name)

    def failure(self, name: str, problem: str) -> Parts:
        """The row stays, so that the others keep their places."""
        row = np.zeros(self._shape, self._dtype)
        for part in [row[field] for field in self._dtype.names] if self._dtype.names else [row]:
            part[...] = math.nan if part.dtype.kind in "fc" else 0
        return row.tobytes(), _json_line(input=name, error=problem)


def _require_shapes(result: Result, shapes: Sequence[tuple[int, ...]]) -> None:
    for array, shape in zip(result.arrays, shapes, strict=True):
        if array.shape != shape:
            raise InputError(
                f"it gives {list(array.shape)} where the first gave {list(shape)}; only .jsonl can hold both"
            )


_ENCODINGS: dict[str, type[_JsonLines | _Csv | _Npy]] = {
    ".jsonl": _JsonLines,
    ".ndjson": _JsonLines,
    ".csv": _Csv,
    ".npy": _Npy,
}
