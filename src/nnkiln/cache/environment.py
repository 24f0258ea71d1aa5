"""Where the cache lies, how large it may grow, and what every entry depends on."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path

import numpy as np

from nnkiln._version import VERSION
from nnkiln.cache.store import Store
from nnkiln.graph import InputError

_DEFAULT_MEGABYTES = 2000
_KERNELS_SHARE = 0.05
_FRONT_DOORS = ("cli", "export", "litert", "nnapi", "tools")  # no entry depends on their source
_PACKAGE = Path(__file__).parents[1]


def chosen_store(folder: Path | None = None, *, of_kernels: bool = False) -> Store | None:
    """None if the cache is turned off, or has nowhere to go. A caller who names a `folder` wants it on."""
    setting = os.environ.get("NNKILN_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise InputError(f"NNKILN_CACHE_MB is {setting!r}; it must be a whole number of megabytes, or 0 for no cache")
    megabytes = int(setting) or (_DEFAULT_MEGABYTES if folder else 0)
    # Kernels are many and small, and have a shelf of their own so that their number pushes no model out.
    share, shelf = (_KERNELS_SHARE, "kernels") if of_kernels else (1 - _KERNELS_SHARE, "")
    try:
        return Store((folder or _folder()).absolute(), int(share * megabytes * 10**6), shelf) if megabytes else None
    except (OSError, RuntimeError):  # no working directory, or no home
        return None


def _folder() -> Path:
    if chosen := os.environ.get("NNKILN_CACHE_DIR"):
        return Path(chosen).expanduser()
    base = Path(os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", ""))
    if not base.is_absolute():
        base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return base / "nnkiln"


def versions_and_settings() -> tuple[object, ...]:
    """Any of our own variables may steer the compiler, so all count but the cache's."""
    ours = (item for item in os.environ.items() if item[0].startswith("NNKILN_"))
    settings = sorted(item for item in ours if not item[0].startswith("NNKILN_CACHE_"))
    return VERSION, _source_digest(), sys.version, np.__version__, settings


def source_is_unchanged() -> bool:
    """False once nnkiln was edited or upgraded under this process, which may then hold a mix of old and new modules."""
    return _source_stamps() == _FIRST_STAMPS


@cache
def _source_digest() -> str:
    """The version does not change with an edit in a checkout, and time stamps change without one in a container."""
    hasher = hashlib.sha256()
    with suppress(OSError):
        for name, (size, _) in sorted(_FIRST_STAMPS.items()):
            with FileIO(f"{_PACKAGE}{name}") as stream:
                hasher.update(b"%b %d %b" % (os.fsencode(name), size, stream.read(size)))
        if source_is_unchanged():
            return hasher.hexdigest()
    return os.urandom(16).hex()  # which no entry has


def _source_stamps() -> dict[str, tuple[int, int]]:
    stamps, folders, prefix = {}, [str(_PACKAGE)], len(str(_PACKAGE))
    with suppress(OSError):  # nnkiln is in an archive
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.name.endswith(".py"):
                        status = entry.stat()
                        stamps[entry.path[prefix:]] = status.st_size, status.st_mtime_ns
                    elif (
                        entry.is_dir() and entry.name != "__pycache__" and entry.path[prefix + 1 :] not in _FRONT_DOORS
                    ):
                        folders.append(entry.path)
    return stamps


_FIRST_STAMPS = _source_stamps()
