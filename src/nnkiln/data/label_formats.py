"""The names in a label file, whichever way it is written: as lines, as a table, or as JSON, YAML or Python data."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

from nnkiln.formats import foreign
from nnkiln.graph import InputError

Names: TypeAlias = list[str] | dict[int, str]  # in order, or by the numbers that the file gives them

_DATA = re.compile(r"""\s*(\{\s*(["'].*?["']|\d+)\s*:|\[\s*(\{\s*)?["'].)""")
_YAML = re.compile(r"^(---\s*$|(names|labels|classes):\s*($|[\[{#]))|\A\s*- \S.*\n\s*- \S", re.MULTILINE)
_PROTOBUF = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)
# Keys and headings, best first, as `_key` spells them.
_LISTS = ("id2label", "names", "classnames", "labels", "classes", "categories", "label2id", "classtoidx")
_NAMES = ("displayname", "classname", "labelname", "categoryname", "name", "label", "class", "category", *_LISTS)
_INDICES = ("index", "idx", "classindex", "classid", "labelid", "categoryid", "id", "label", "class", "")
_SEPARATORS = "\t;,|"
_TITLE_ROWS = 10


def text_of(contents: bytes) -> str:
    try:
        return contents.decode(json.detect_encoding(contents))  # UTF-8, 16 or 32, with or without a byte order mark
    except UnicodeDecodeError as error:
        line = contents.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8") from None


def data_in(text: str) -> Any:
    """JSON, or what Python prints for a dictionary or a list."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"it is not valid JSON ({error})") from None


def read_names(contents: bytes, file_name: str) -> tuple[Names, bool]:
    """The names, and whether they are mere lines of text, which may still start with their numbers."""
    if (kind := foreign.describe(contents[: foreign.HEAD_BYTES])) not in (None, foreign.JSON):
        raise InputError(f"it is {kind}")
    text, suffix = re.sub(r"\r\n?", "\n", text_of(contents)), PurePath(file_name).suffix.lower()
    if "\0" in text:
        raise InputError("it is not text; save it as UTF-8")
    if not text.strip():
        raise InputError("it is empty")
    if _PROTOBUF.search(text):
        raise InputError("it is a .pbtxt label map, whose ids need not be the model's classes; give one label a line")
    if suffix in (".yaml", ".yml"):
        return _names_in(_yaml(text)), False
    if suffix == ".json" or _DATA.match(text):
        return _names_in(data_in(text)), False
    if _YAML.search(text):
        return _names_in(_yaml(text)), False
    if is_table := suffix in (".csv", ".tsv"):
        text = re.sub(r"(?<![,;\t])[,;\t]+$", "", text, flags=re.MULTILINE)  # empty last cells
    if names := _table(text, is_table):
        return names, False
    return [line.strip() for line in text.rstrip().split("\n")], True


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # it builds nothing but text, so `no`, `on` and `1.10` stay names
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML ({' '.join(str(error).split())})") from None


def _key(heading: object) -> str:
    return re.sub(r"[\W_]|^unnamed: 0$", "", str(heading).lower())


def _names_in(data: Any) -> Names:
    if isinstance(data, dict):
        inner = {_key(key): value for key, value in data.items() if isinstance(value, list | dict) and value}
        data = next((inner[key] for key in _LISTS if key in inner), data)
    if isinstance(data, dict) and len(data) == 1 and isinstance(only := next(iter(data.values())), list | dict):
        data = only
    if isinstance(data, list | tuple) and data:
        if all(map(_is_scalar, data)):
            return [str(name).strip() for name in data]
        if all(isinstance(record, dict) and record.keys() == data[0].keys() for record in data):
            headings = [key for key in data[0] if all(_is_scalar(record[key]) for record in data)]
            if names := _columns(headings, [[str(record[key]) for key in headings] for record in data]):
                return names
    if isinstance(data, dict) and data:
        # Keras gives ImageNet's names after their WordNet ids.
        values = [value[-1] if isinstance(value, list) and len(value) == 2 else value for value in data.values()]
        by_name = all(isinstance(key, str) and isinstance(value, int) for key, value in data.items())
        for numbers, texts in [(data, values), (values, data)][by_name:]:
            if all(map(_is_scalar, values)) and _are_numbers(numbers):
                return _numbered(numbers, texts)
    raise InputError(
        "it holds no list of names, nor a map between names and class numbers, alone or under a key such as `names`"
    )


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float)


def _are_numbers(values: Iterable[object]) -> bool:
    return all(_NUMBER.fullmatch(str(value).strip()) for value in values)


def _numbered(numbers: Iterable[Any], names: Iterable[object]) -> dict[int, str]:
    found: dict[int, str] = {}
    for number, name in zip((int(float(number)) for number in numbers), names, strict=True):
        if number in found:
            raise InputError(f"it gives class {number} twice, as {found[number]!r} and as {name!r}")
        found[number] = str(name).strip()
    return found


def _table(text: str, is_declared: bool) -> Names | None:
    """None for mere lines, whose names may hold commas. A table has headings, or the suffix and rows of one width."""
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        try:
            cells = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        rows = [[cell.strip() for cell in row] for row in cells if "".join(row).strip() and row[0][:2] != "# "]
        for at, headings in enumerate(rows[:_TITLE_ROWS]):
            keys = list(map(_key, headings))
            is_wide = sum(map(bool, keys)) > 1 or (len(keys) > 1 and not keys[0])
            known = sum(key in _NAMES + _INDICES for key in keys if key)
            is_heading = known >= (1 if is_declared else 2) and (is_wide or (at == 0 and keys[0] in _NAMES))
            if is_heading and not any(map(_NUMBER.fullmatch, headings)) and (body := rows[at + 1 :]):
                return _columns(headings, body, separator)
        if not is_declared or not rows or len(rows[0]) < 2 or len(set(map(len, rows))) > 1:
            continue
        if len(rows) == 1:
            return [cell for cell in rows[0] if cell]
        numeric = [at for at in range(len(rows[0])) if _are_numbers(row[at] for row in rows[1:])]
        if numeric:
            has_headings = not _are_numbers(rows[0][at] for at in numeric)
            return _columns(["id" if at == numeric[0] else "-text" for at in range(len(rows[0]))], rows[has_headings:])
    return None


def _columns(headings: Sequence[object], rows: Sequence[Sequence[str]], separator: str = ",") -> Names | None:
    """Without a known heading for the names, they are all the text of each row."""
    keys, width = list(map(_key, headings)), len(headings)
    # A last cell with a comma, and without quotes, comes in pieces.
    whole = [[*row[: width - 1], f"{separator} ".join(filter(None, row[width - 1 :])), *[""] * width] for row in rows]
    columns = [[row[at] for row in whole] for at in range(width)]
    numeric = [at for at in range(width) if _are_numbers(columns[at])]
    index = next((at for key in _INDICES for at in numeric if keys[at] == key), None)
    others = [at for at in range(width) if at != index and any(columns[at])]
    texts = [at for at in others if at not in numeric] or others
    chosen = next(([at] for key in _NAMES for at in texts if keys[at] == key), texts)
    if not chosen:
        return None if index is None else columns[index]
    if index is None and (stated := [at for at in others if keys[at] in _INDICES[:6]]):
        cell = next(cell for cell in columns[stated[0]] if not _are_numbers([cell]))
        raise InputError(f"its column {headings[stated[0]]!r} holds {cell!r}, which is no class number")
    if index is None and len(numeric) == 1 and numeric != chosen:  # under a heading of the user's own
        numbers = sorted(int(float(cell)) for cell in columns[numeric[0]])
        index = numeric[0] if numbers in (list(range(len(rows))), list(range(1, len(rows) + 1))) else None
    names = [", ".join(filter(None, (row[at] for at in chosen))) for row in whole]
    return names if index is None else _numbered(columns[index], names)
