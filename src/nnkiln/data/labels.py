"""Label files: one class a line, in order or after its index. The number of classes settles any doubt."""

import codecs
import csv
import re
from functools import lru_cache

from nnkiln.formats import foreign
from nnkiln.graph import InputError

_INDEXED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|[.)]?\s+)(.*)", re.ASCII)
_ROW = re.compile(r'(?:\d{1,9}|"\d{1,9}")([,;\t]).*|"(?:[^"]|"")+"', re.ASCII)  # as a spreadsheet saves one
_DICTIONARY = re.compile(r"\s*(\{\s*['\"]?\w+['\"]?\s*:|\[\s*['\"]\w)")
_BACKGROUND = re.compile(r"[_\W]*(background|dummy)[_\W]*|\?+", re.IGNORECASE)


@lru_cache(maxsize=8)  # a batch asks for each input
def parse_labels(contents: bytes, classes: int | None) -> tuple[dict[int, str], list[str]]:
    """Each class's label, and a note for each adjustment. `classes` is None where the model does not tell it."""
    lines = [_unquoted(line.strip()) for line in re.split(r"\r\n?|\n", _decode(contents).rstrip())]
    filled = [line for line in lines if line]
    if not filled:
        raise InputError("it is empty")
    if (indexed := _indexed(filled, classes)) is not None:
        if classes is None or len(indexed) not in (classes - 1, classes, classes + 1):
            return indexed, []
        first = min(indexed)
        if (
            list(indexed) != list(range(first, first + len(indexed)))
            or first > 1
            or (first, len(indexed)) == (1, classes - 1)
        ):
            return indexed, []
        lines = filled = list(indexed.values())  # numbered lines, which may count from 1 or miss the background
    if classes is None:
        return dict(enumerate(lines)), []
    for names in (filled, lines):  # a blank line is spacing, or else a class without a name
        if len(names) == classes:
            return dict(enumerate(names)), []
    has_background = _BACKGROUND.fullmatch(filled[0])
    if len(filled) == classes + 1 and has_background:
        return dict(enumerate(filled[1:])), [f"the model has no class for the first label, {filled[0]!r}"]
    if len(filled) == classes - 1 and not has_background:
        return dict(enumerate(["background", *filled])), ["one label too few, so class 0 is taken to be the background"]
    raise InputError(f"it has {len(filled)} label(s), but the model has {classes} classes; give one label a line")


def _decode(contents: bytes) -> str:
    wide = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if _DICTIONARY.match(contents[: foreign.HEAD_BYTES].decode("utf-8-sig", "ignore")):
        raise InputError("it is a dictionary or a list in JSON or Python; give one label a line")
    if not wide and (kind := foreign.describe(contents[: foreign.HEAD_BYTES])):
        raise InputError(f"it is {kind}")
    try:
        text = contents.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = contents.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError("it is not UTF-8 text, nor UTF-16 with a byte order mark; save it as UTF-8")
    return text


def _unquoted(line: str) -> str:
    """A line without a spreadsheet's quotes and empty last cells."""
    if not (row := _ROW.fullmatch(line)) or len(line) > csv.field_size_limit():
        return line
    separator = row[1] or ","
    first, *rest = next(csv.reader([line], delimiter=separator))
    return f"{first}{separator}{separator.join(rest).rstrip(separator)}" if rest else first


def _indexed(lines: list[str], classes: int | None) -> dict[int, str] | None:
    """None unless each line starts with another class's index. Labels such as "50 cents" do not."""
    matches = [_INDEXED.fullmatch(line) for line in lines]
    indexed = dict(sorted((int(match[1]), match[2]) for match in matches if match))
    if len(indexed) < len(lines):
        return None
    from_one = classes is not None and list(indexed) in (list(range(1, classes + 1)), list(range(classes + 1)))
    return indexed if classes is None or max(indexed) < classes or from_one else None
