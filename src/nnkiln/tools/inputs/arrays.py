"""NumPy's .npy and .npz files, in and out. Nothing is ever unpickled."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from nnkiln.graph import Array, InputError, ModelError
from nnkiln.tools.inputs.feeding import Window
from nnkiln.tools.inputs.files import writing

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\3\4"


def parse_npy(contents: bytes) -> Array:
    """The array, in this machine's byte order."""
    with _damage_reported():
        array: Array = np.lib.format.read_array(io.BytesIO(contents), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def map_npy(path: Path) -> Array:
    """The array, without reading its elements."""
    with _damage_reported():
        return np.lib.format.open_memmap(path, "r")


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError, OverflowError, MemoryError) as error:
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise InputError(
                "it holds pickled Python objects, which nnkiln never opens; save numbers instead"
            ) from None
        raise InputError(f"it is a truncated or damaged .npy file ({error})") from None


def parse_npz(contents: bytes) -> dict[str, Array]:
    from nnkiln.formats.archives import Archive

    try:
        archive = Archive(np.frombuffer(contents, np.uint8))
        members = {name.removesuffix(".npy"): archive.read(name) for name in archive.names if name.endswith(".npy")}
    except ModelError as error:
        raise InputError(str(error)) from None
    if not members:
        raise InputError("it is a zip archive without NumPy arrays")
    return {name: parse_npy(member) for name, member in members.items()}


def check_destination(path: Path, count: int) -> None:
    """Raise InputError if `save_arrays` could not write `count` arrays there."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"cannot write {str(path)!r}: its suffix must be .npy or .npz")
    if path.suffix.lower() == ".npy" and count != 1:
        raise InputError(f"cannot write {str(path)!r}: the model has {count} outputs, so name an .npz file")


def save_arrays(path: Path, names: Sequence[str], arrays: Sequence[Array]) -> None:
    from nnkiln.formats.archives import write_archive

    check_destination(path, len(arrays))
    names = _as_paths(names)
    with writing(path) as stream:
        if path.suffix.lower() == ".npy":
            stream.write(_npy(arrays[0]))
        else:
            write_archive({f"{name}.npy": _npy(array) for name, array in zip(names, arrays, strict=True)}, stream)


def save_windows(path: Path, names: Sequence[str], windows: Sequence[Window]) -> None:
    """Several windows lie along a new first axis, and an .npz file gets their times too."""
    if len(windows) == 1:
        save_arrays(path, names, windows[0].arrays)
        return
    columns = list(zip(*(window.arrays for window in windows), strict=True))
    if any(len({array.shape for array in column}) > 1 for column in columns):
        raise InputError(f"cannot write {str(path)!r}: the outputs' shapes vary from window to window; use --json")
    times = {"window_seconds": np.array([w.seconds for w in windows])} if path.suffix.lower() == ".npz" else {}
    save_arrays(path, [*_as_paths(names, taken=times), *times], [*map(np.stack, columns), *times.values()])


def _as_paths(names: Sequence[str], taken: Collection[str] = ()) -> Sequence[str]:
    """The names become paths in a zip archive. If any would be a bad one, all go by position."""
    if len({*names, *taken}) < len(names) + len(taken) or not all(map(is_inner_path, names)):
        return [f"output_{position}" for position in range(len(names))]
    return names


def is_inner_path(name: str) -> bool:
    return name.isprintable() and "\\" not in name and not {"", ".."} & set(name.split("/")) and len(name) < 4096


def _npy(array: Array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array.astype(np.bytes_) if array.dtype.hasobject else array, allow_pickle=False)
    return stream.getvalue()
