"""The names in a label file, whichever way it is written: as lines, as a table, or as JSON, YAML or Python data."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

from nnkiln.formats import foreign
from nnkiln.graph import InputError
from nnkiln.graph.errors import filtered_warnings

Names: TypeAlias = list[str] | dict[int, str]  # in order, or by the numbers that the file gives them

_DATA = re.compile(r"""\s*(\{\s*(["'].*?["']|\d+)\s*:|\[\s*(\{\s*)?["'].)""")
_YAML = re.compile(r"^(names|labels|classes):\s*($|[\[{#])|\A---\s*\n.*:|\A(---)?\s*- \S.*\n\s*- \S", re.MULTILINE)
_PROTOBUF = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)
_CODE = re.compile(r"/\S+|[a-zA-Z]?[\d.]+")
_PROSE_COMMA = re.compile(r'(?<=[^\d\s",]),(?= +[^\d\s"])')  # as in "dog, hound"
_KEPT_COMMA = "\uffff"  # stands for one that parts no cells
_ADD_HEADINGS = "head the columns `index` and `name`"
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
            with filtered_warnings("ignore"):
                return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"it is not valid JSON ({error})") from None


def read_names(contents: bytes, file_name: str, classes: int | None) -> tuple[Names, bool]:
    """The names, and whether they are mere lines of text, which may still start with their numbers."""
    if (kind := foreign.describe(contents[: foreign.HEAD_BYTES])) not in (None, foreign.JSON):
        raise InputError(f"it is {kind}")
    text, suffix = re.sub(r"\r\n?", "\n", text_of(contents)), PurePath(file_name).suffix.lower()
    if "\0" in text:
        raise InputError("it is not text; save it as UTF-8")
    is_table = suffix in (".csv", ".tsv")
    if not (text.strip(f"{_SEPARATORS} \n") if is_table else text).strip():
        raise InputError("it is empty")
    if _PROTOBUF.search(text):
        raise InputError("it is a .pbtxt label map, whose ids need not be the model's classes; give one label a line")
    if suffix in (".yaml", ".yml"):
        return _names_in(_yaml(text)), False
    if suffix == ".json" or _DATA.match(text):
        return _names_in(data_in(text)), False
    if _YAML.search(text):
        return _names_in(_yaml(text)), False
    if names := _table(text, is_table, classes):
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


def _table(text: str, is_declared: bool, classes: int | None) -> Names | None:
    """None for mere lines, whose names may hold commas. A table has known headings, or the suffix of one."""
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        rows = _rows(text, separator)
        for at, headings in enumerate(rows[:_TITLE_ROWS]):
            keys = list(map(_key, headings))
            is_wide = sum(map(bool, keys)) > 1 or (len(keys) > 1 and not keys[0])
            known = sum(key in _NAMES + _INDICES for key in keys if key)
            is_heading = known >= (1 if is_declared else 2) and (is_wide or (at == 0 and keys[0] in _NAMES))
            if is_heading and not any(map(_NUMBER.fullmatch, headings)) and (body := rows[at + 1 :]):
                return _columns(headings, body, separator)
        if is_declared and len(rows) == 1 and len(names := [cell for cell in rows[0] if cell]) > 1:
            return names
        if is_declared and (found := _headless(_rows(_PROSE_COMMA.sub(_KEPT_COMMA, text), separator), classes)):
            return found
    return None


def _rows(text: str, separator: str) -> list[list[str]]:
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    filled = (row for row in rows if "".join(row).strip() and row[0][:2] != "# ")
    return [[cell.strip().replace(_KEPT_COMMA, ",") for cell in row] for row in filled]


def _headless(rows: Sequence[Sequence[str]], classes: int | None) -> Names | None:
    """Rows with no heading that is known. They are a table if they have a column of numbers, or one width."""
    widths = set(map(len, rows))
    if len(rows) < 2 or min(widths) < 2:
        return None
    numeric = [at for at in range(min(widths)) if _are_numbers(row[at] for row in rows[1:])]
    if not numeric and len(widths) > 1:
        return None
    if odd := [rows[0][at] for at in numeric if not _are_numbers([rows[0][at]])]:
        if len(rows) == classes:
            raise InputError(f"its first row holds {odd[0]!r}, which is no class number; mend it, or {_ADD_HEADINGS}")
        rows = rows[1:]
    return _columns(["id" if at in numeric[:1] else "" for at in range(max(widths))], rows)


def _columns(headings: Sequence[object], rows: Sequence[Sequence[str]], separator: str = ",") -> Names | None:
    keys, width = list(map(_key, headings)), len(headings)
    # A last cell with a comma, and without quotes, comes in pieces.
    whole = [[*row[: width - 1], f"{separator} ".join(filter(None, row[width - 1 :])), *[""] * width] for row in rows]
    columns = [[row[at] for row in whole] for at in range(width)]
    numeric = [at for at in range(width) if _are_numbers(columns[at])]
    index = next((at for key in _INDICES for at in numeric if keys[at] == key), None)
    others = [at for at in range(width) if at != index and any(columns[at])]
    if not (texts := [at for at in others if at not in numeric] or others):
        return None if index is None else columns[index]
    if index is None and (stated := [at for at in others if keys[at] in _INDICES[:6]]):
        cell = next(cell for cell in columns[stated[0]] if not _are_numbers([cell]))
        raise InputError(f"its column {headings[stated[0]]!r} holds {cell!r}, which is no class number")
    chosen = next((at for key in _NAMES for at in texts if keys[at] == key), None)
    names = _only_names([columns[at] for at in texts]) if chosen is None else columns[chosen]
    for at in numeric if index is None else ():
        numbers = [int(float(cell)) for cell in columns[at]]
        if columns[at] is not names and sorted(numbers) in (list(range(len(rows))), list(range(1, len(rows) + 1))):
            if numbers != sorted(numbers):
                raise InputError(f"its column {headings[at]!r} may hold class numbers; head it `index`, or remove it")
            index = at
    return names if index is None else _numbered(columns[index], names)


def _only_names(columns: Sequence[list[str]]) -> list[str]:
    """Remarks leave cells empty, and codes such as WordNet's n01440764 or Freebase's /m/09x0r are no words."""
    most = max(sum(map(bool, column)) for column in columns)
    full = [column for column in columns if sum(map(bool, column)) == most]
    words = [column for column in full if not all(map(_CODE.fullmatch, column))] or full
    if len(words) > 1:
        raise InputError(f"either {words[0][0]!r} or {words[1][0]!r} may be a class's name; {_ADD_HEADINGS}")
    return words[0]
