"""Writes a model in the format that a name asks for. The writer is imported on first use: most programs only read."""

import io
import os
from pathlib import Path
from typing import IO

from nnkiln.formats.files import replacing
from nnkiln.formats.schemas.dialects import IDENTIFIERS, Format, dialect
from nnkiln.graph import InputError, Model, ModelError

_PACKAGE_SUFFIXES = (".nnpackage", ".zip")


def serialize(model: Model, format: Format = "tflite") -> bytes:
    """The contents of a .tflite or a .circle file that holds `model`."""
    if format not in IDENTIFIERS:
        raise InputError(f"the format must be 'tflite' or 'circle', not {format!r}")
    stream = io.BytesIO()
    _write(model, format, stream)
    return stream.getvalue()


def format_of(path: str | os.PathLike[str]) -> Format:
    """The format of the model that is saved at `path`."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError(f"a model is saved to a path, and {path!r:.60} is none; the model comes first")
    suffix = Path(path).suffix.lower()
    if suffix not in (".tflite", ".circle", *_PACKAGE_SUFFIXES):
        raise InputError(f"cannot save {os.fspath(path)!r}: its suffix must be .tflite, .circle, .nnpackage or .zip")
    return "tflite" if suffix == ".tflite" else "circle"


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` as it is, in the format of the path's suffix. A file is replaced only once the new one is whole."""
    format, target = format_of(path), Path(path)
    suffix = target.suffix.lower()
    try:
        if suffix in _PACKAGE_SUFFIXES:
            _save_package(model, target, zipped=suffix == ".zip")
        else:
            with replacing(target) as stream:
                _write(model, format, stream)
    except OSError as error:
        raise ModelError(f"cannot save {str(target)!r}: {error.strerror or error}") from None


def _require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"only a Model can be saved, not {type(model).__name__}; nnkiln.load gives one")


def _write(model: Model, format: Format, stream: IO[bytes]) -> None:
    from nnkiln.formats.archives import write_archive
    from nnkiln.formats.writer import write_model

    _require_model(model)
    write_model(model, dialect(format), stream)
    if model.files:
        write_archive(model.files, stream)


def _save_package(model: Model, target: Path, zipped: bool) -> None:
    from nnkiln.formats.archives import write_archive
    from nnkiln.formats.nnpackage import package_files

    _require_model(model)
    files = package_files(model, lambda: serialize(model, "circle"))
    if zipped:
        with replacing(target) as stream:
            write_archive({f"{target.stem}/{name}": data for name, data in files.items()}, stream)
        return
    # A folder cannot be swapped in one step. But its manifest is written last, so it always names a whole model.
    target.mkdir(exist_ok=True)
    for name, data in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(target / name) as stream:
            stream.write(data)
