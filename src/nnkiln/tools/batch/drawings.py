"""Where the drawings of a batch go: a folder that mirrors the inputs' own."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnkiln.graph import InputError
from nnkiln.tools.inputs.files import blaming, writing
from nnkiln.tools.outputs.drawing import format_for


def drawing_name(path: Path) -> Path:
    """It keeps the input's format if it can."""
    return path if format_for(path) else path.with_name(f"{path.name}.jpg")


class Drawings:
    def __init__(self, folder: Path, arguments: Sequence[str], inputs: Iterable[str]) -> None:
        """`arguments` are what named the `inputs`."""
        self._folder, place = folder, folder.resolve()
        parents = set(map(_absolute, {os.path.dirname(name) for name in inputs}))  # noqa: PTH120 (there may be millions)
        scanned = [_absolute(word) for word in arguments if Path(word).is_dir()]
        is_scanned = any(place.is_relative_to(each.resolve()) for each in scanned)
        if is_scanned or any(parent.resolve().is_relative_to(place) for parent in parents):
            raise InputError(f"cannot draw into {str(folder)!r}: the drawings would lie among the inputs; name another")
        self._root = Path(os.path.commonpath([*parents, *scanned]))

    def path_for(self, name: str) -> Path:
        return self._folder / drawing_name(_absolute(name).relative_to(self._root))

    def write(self, name: str, contents: bytes) -> None:
        path = self.path_for(name)
        with blaming(f"cannot write {str(path)!r}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as stream:
            stream.write(contents)


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100 (a link keeps its own name)
