"""A large file is hashed once, for as long as it stays as it is."""

import os

import pytest

from nnkiln.cache import codec
from nnkiln.cache.disk import digest_of
from nnkiln.formats.files import read_file
from nnkiln.graph import mapping


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "64")
    (path := tmp_path / "large").write_bytes(bytes(mapping.FEWEST_BYTES))
    return path


def test_a_file_that_has_just_changed_is_always_hashed(large_file):
    assert mapping.stamp_of(read_file(large_file)) is None


def test_a_change_is_seen_whatever_its_time_stamps_say(large_file, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_COARSEST_TICK", -1)
    hashed, digest = [], codec.digest
    monkeypatch.setattr(
        codec, "digest", lambda value, *rest: hashed.append(getattr(value, "size", 0)) or digest(value, *rest)
    )
    first, again = (digest_of(read_file(large_file), tmp_path / "cache") for _ in range(2))
    is_kept = mapping.stamp_of(read_file(large_file)) is not None  # only some file systems tell
    assert first == again and hashed.count(mapping.FEWEST_BYTES) == 2 - is_kept

    before = large_file.stat()
    while large_file.stat().st_ctime_ns == before.st_ctime_ns:
        with large_file.open("r+b") as stream:
            stream.seek(1000)
            stream.write(b"x")
        os.utime(large_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest_of(read_file(large_file), tmp_path / "cache") != first
