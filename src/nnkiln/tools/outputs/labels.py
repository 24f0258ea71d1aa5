"""Which class each name of a label file belongs to. The number of classes settles any doubt."""

import csv
import re
from functools import lru_cache

from nnkiln.graph import InputError
from nnkiln.tools.inputs.label_formats import Names, read_names

_INDEXED = re.compile(r"(\d{1,9})(\s*[:,;]\s*|[.)]?\s+)(?!(?:to|or|and) |- ?\d|%)(.*)", re.ASCII)
_ROW = re.compile(r'(?:\d{1,9}|"\d{1,9}")([,;\t]).*|"(?:[^"]|"")+"', re.ASCII)  # as a spreadsheet saves one
_BACKGROUND = re.compile(r"[_\W]*(background|dummy)[_\W]*|\?+", re.IGNORECASE)
_PLURALS = ("s", "people", "children", "feet")
_WITH_BACKGROUND = (91, 1001)  # TensorFlow's COCO and ImageNet; in other lists, any label may be the missing one


@lru_cache(maxsize=8)  # a batch asks for each input
def parse_labels(contents: bytes, classes: int | None, file_name: str = "") -> tuple[dict[int, str], list[str]]:
    """Each class's label, and a note for each adjustment. `classes` is None where the model does not tell it."""
    names, are_lines = read_names(contents, file_name, classes)
    if are_lines and isinstance(names, list):
        names = _without_numbers(list(map(_unquoted, names)), classes)
    if isinstance(names, list):
        return _in_order(names, classes, blanks_may_space=are_lines)
    first, last = min(names), max(names)
    notes = ["it has no label for class 0"] if first else []
    if classes is None or (first, last, len(names)) == (1, classes - 1, classes - 1):
        return names, notes
    if first <= 1 and last - first + 1 == len(names):  # they may count from 1, or miss the background
        return _in_order([names[number] for number in sorted(names)], classes, blanks_may_space=False)
    if not classes // 2 <= last < classes:  # with gaps, nothing else tells that they are another model's
        raise InputError(f"it names classes {first} to {last}, but the model has {classes} classes")
    return names, notes


def _in_order(names: list[str], classes: int | None, blanks_may_space: bool) -> tuple[dict[int, str], list[str]]:
    if classes is None or len(names) == classes:  # then a blank line is a class without a name
        return dict(enumerate(names)), []
    filled = [name for name in names if name] if blanks_may_space else names
    if len(filled) == classes:
        return dict(enumerate(filled)), []
    has_background, advice = _BACKGROUND.fullmatch(filled[0]), ""
    if len(filled) == classes + 1 and has_background:
        return dict(enumerate(filled[1:])), [f"the model has no class for the first label, {filled[0]!r}"]
    if len(filled) == classes - 1 and not has_background:
        if classes in _WITH_BACKGROUND:
            return dict(enumerate(["background", *filled])), ["one label too few, so class 0 is the background"]
        advice = "; add the missing one, and if class 0 is a background, put `background` first"
    raise InputError(f"it has {len(filled)} label(s), but the model has {classes} classes{advice}")


def _unquoted(line: str) -> str:
    """A line without a spreadsheet's quotes and empty last cells."""
    if not (row := _ROW.fullmatch(line)) or len(line) > csv.field_size_limit():
        return line
    separator = row[1] or ","
    first, *rest = next(csv.reader([line], delimiter=separator))
    return f"{first}{separator}{separator.join(rest).rstrip(separator)}" if rest else first


def _without_numbers(lines: list[str], classes: int | None) -> Names:
    """`lines`, unless each starts with another class's index. Labels such as "50 cents" and "2 stars" do not."""
    filled = [line for line in lines if line]
    matches = [match for line in filled if (match := _INDEXED.fullmatch(line))]
    indexed = {int(match[1]): match[3] for match in matches}
    if not filled or len(indexed) < len(filled):
        return lines
    if all(match[2] == " " for match in matches) and _are_amounts(indexed):  # nothing else sets the numbers apart
        return lines
    is_numbering = classes is not None and sorted(indexed) in (list(range(1, classes + 1)), list(range(classes + 1)))
    return indexed if classes is None or max(indexed) < classes or is_numbering else lines


def _are_amounts(indexed: dict[int, str]) -> bool:
    """Whether the numbers count what follows: it repeats, or it is in the plural just where they are not 1."""
    names = {number: name.lower() for number, name in indexed.items()}
    repeats = len({name.removesuffix("s") for name in names.values()}) <= (len(names) + 1) / 2
    agrees = all(name.partition(" ")[0].endswith(_PLURALS) == (number != 1) for number, name in names.items())
    return len(names) > 1 and (repeats or agrees)
