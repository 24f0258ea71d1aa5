"""The folder of an export, which may hold earlier exports and the user's own files."""

import re
from collections.abc import Mapping
from pathlib import Path

from nnkiln.export import example
from nnkiln.formats.files import replacing
from nnkiln.graph import InputError
from nnkiln.tools.inputs.files import blaming

_MARK = "/* Written by nnkiln"
_TARGET = re.compile(rf"{re.escape(_MARK)} \S+ for the target (\S+)\. ")


def names_for(prefix: str) -> tuple[str, str, str, str]:
    """The library, the C source that may take its place, the header and the example."""
    return f"lib{prefix}.a", f"{prefix}.c", f"{prefix}.h", f"{prefix}{example.SUFFIX}"


def update(folder: Path, prefix: str, files: Mapping[str, bytes]) -> tuple[list[Path], list[str]]:
    """Writes `files`, and leaves nothing of an earlier export to be built instead. Returns the paths, and notes."""
    library, source, header, own_example = (folder / name for name in names_for(prefix))
    contents, notes = {folder / name: data for name, data in files.items()}, []
    with blaming(f"cannot write to the folder {str(folder)!r}"):
        folder.mkdir(parents=True, exist_ok=True)
        for path in (library, source, header):
            text = _text(path) if path in contents else ""
            if text and not (f"{prefix}_init\0" in text if path == library else text.startswith(_MARK)):
                raise InputError(f"its {path.name} was not written by nnkiln; choose another --prefix or folder")
        for path in sorted(folder.glob(f"*{example.SUFFIX}")):
            text, its_prefix = _text(path), path.name.removesuffix(example.SUFFIX)
            if (renewed := example.renewed(its_prefix, text)) is not None:
                if path != own_example and renewed != text:
                    contents[path] = renewed.encode()
                    notes.append(f"{path.name}, of an earlier export, now has a main only if that is asked for")
            elif text and (path == own_example or _text(folder / f"{its_prefix}.h").startswith(_MARK)):
                contents.pop(path, None)
                has_main = "main(" in text and "_EXAMPLE_MAIN" not in text
                advice = "; if this folder is a library, move it out, or its main replaces the program's" * has_main
                notes.append(f"{path.name} has been edited, so it is left as it is{advice}")
        earlier = _TARGET.match(_text(header))
        for path, data in contents.items():
            with replacing(path) as stream:
                stream.write(data)
        is_ours = {source: _text(source).startswith(_MARK), library: earlier and earlier[1] != "c"}
        for path in (source, library):
            if path not in contents and is_ours[path] and path.is_file():
                path.unlink()
                notes.append(f"removed {path.name}, which an earlier export wrote and the new header does not fit")
    return list(contents), notes


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
