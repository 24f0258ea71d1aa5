"""The folder of an export, which may hold earlier exports and the user's own files."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from nnkiln.export import example
from nnkiln.formats.files import replacing
from nnkiln.graph import InputError
from nnkiln.tools.inputs.files import blaming

_MARK = "/* Written by nnkiln"
_TARGET = re.compile(rf"{re.escape(_MARK)} \S+ for the target (\S+)\. ")
_SIGNATURE = re.compile(r"(?:#|//) Written by nnkiln for (\w+) ")


def names_for(prefix: str) -> tuple[str, ...]:
    """The library, the C source that may take its place, the header and the example; and the two files for the web."""
    return (
        f"lib{prefix}.a",
        f"{prefix}.c",
        f"{prefix}.h",
        f"{prefix}{example.SUFFIX}",
        f"{prefix}.wasm",
        f"{prefix}.mjs",
    )


def _is_ours(path: Path, prefix: str) -> bool:
    """Or it is missing or empty."""
    text = _text(path)
    if path.suffix == ".wasm":
        return not text or bool(re.search(r"nnkiln [0-9a-f]{16}$", text[-32:]))
    return not text or (f"{prefix}_init\0" in text if path.suffix == ".a" else text.startswith(_MARK))


def _not_ours(name: object) -> InputError:
    return InputError(f"its {name} was not written by nnkiln; choose another --prefix or folder")


def _write(contents: Mapping[Path, bytes]) -> None:
    for path, data in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(data)


def _removed(path: Path) -> str:
    path.unlink()
    return f"removed {path.name}, which an earlier export wrote and the new header does not fit"


def _signed(name: str, prefix: str, text: str) -> str:
    """With a first line that tells later exports whether it has been edited."""
    comment = "//" if name.endswith((".cpp", ".ino")) else "#"
    return (
        f"{comment} Written by nnkiln for {prefix} ({zlib.crc32(text.encode()):08x}). Once edited, it is kept.\n{text}"
    )


def update_package(
    folder: Path, prefix: str, made: Mapping[str, bytes], editable: Mapping[str, str]
) -> tuple[list[Path], list[str]]:
    contents, notes = {folder / name: data for name, data in made.items()}, []
    with blaming(f"cannot write to the folder {str(folder)!r}"):
        for name in made:
            if not _is_ours(folder / name, prefix):
                raise _not_ours(name)
        for name, text in editable.items():
            old = _text(folder / name)
            first, _, rest = old.partition("\n")
            if old and not (owner := _SIGNATURE.match(first)):
                raise _not_ours(name)
            if old and owner and owner[1] != prefix:
                raise InputError(f"it is the package of {owner[1]}; give each model a folder of its own")
            if old in ("", _signed(name, prefix, rest)):
                contents[folder / name] = _signed(name, prefix, text).encode()
            else:
                notes.append(f"{name} has been edited, so it is left as it is")
        _write(contents)
        for path in sorted(path for name in names_for(prefix)[:2] for path in folder.glob(f"src/**/{name}")):
            if path not in contents and _is_ours(path, prefix):
                notes.append(_removed(path))
    return list(contents), notes


def update(folder: Path, prefix: str, files: Mapping[str, bytes]) -> tuple[list[Path], list[str]]:
    """Writes `files`, and leaves nothing of an earlier export to be built instead. Returns the paths, and notes."""
    library, source, header, own_example, *web = (folder / name for name in names_for(prefix))
    contents, notes = {folder / name: data for name, data in files.items()}, list[str]()
    with blaming(f"cannot write to the folder {str(folder)!r}"):
        folder.mkdir(parents=True, exist_ok=True)
        for path in (library, source, header, *web):
            if path in contents and not _is_ours(path, prefix):
                raise _not_ours(path.name)
        if header not in contents:  # the files for the web are apart from those for C
            _write(contents)
            return list(contents), notes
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
        _write(contents)
        is_ours = {source: _text(source).startswith(_MARK), library: earlier and earlier[1] != "c"}
        for path in (source, library):
            if path not in contents and is_ours[path] and path.is_file():
                notes.append(_removed(path))
    return list(contents), notes


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
