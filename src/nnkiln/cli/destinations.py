"""Keeps what a command writes off what it reads. Each command that writes asks before it starts to work."""

import os
import stat
from collections.abc import Hashable, Iterable
from pathlib import Path

import nnkiln
from nnkiln.formats.files import noting_reads
from nnkiln.graph import InputError, Model


def load_model(path: Path) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    with noting_reads() as paths:
        return nnkiln.load(path), paths


def check_apart(written: Iterable[Path | None], read: Iterable[str | Path | None]) -> None:
    """Raises InputError if a file of `written` is another of them, or one of `read`, under any name."""
    outputs: dict[Hashable, Path] = {}
    for path in filter(None, written):
        if (identity := _identity(path)) in outputs:
            raise InputError(
                f"cannot write both {str(outputs[identity])!r} and {str(path)!r}: they are one file; name another"
            )
        if identity is not None:
            outputs[identity] = path
    if not any(map(os.path.exists, outputs.values())):  # a data set may have millions of files
        return
    for source in filter(None, read):
        if output := outputs.get(_identity(source)):
            other = "" if Path(source) == output else f", as {str(source)!r}"
            raise InputError(f"cannot write {str(output)!r}: this command reads it{other}; name another output")


def _identity(path: str | Path) -> Hashable:
    """The same for all names of a file, be it there yet or not. None for a pipe or a device, which keeps nothing."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return os.path.normcase(real)
    if not stat.S_ISREG(status.st_mode):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(real)
