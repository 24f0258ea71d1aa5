"""The disk cache by itself: what it keeps, whom it believes, and how it fails."""

import functools
import os
import stat
import zlib
from dataclasses import dataclass

import numpy as np
import pytest
from support.processes import output_of, run_python, start_python

import nnkiln
from nnkiln.cache import DiskCache, codec, environment, store
from nnkiln.graph import DType, mapping


@dataclass
class Pair:
    first: object
    second: object


def keep(key, value):
    cache = DiskCache("test")
    cache.write(cache.name(key), value)


def fetch(key, kinds=()):
    cache = DiskCache("test")
    return cache.read(cache.name(key), kinds)


def test_plain_data_comes_back_equal():
    value = {("a", 1): [Pair(b"\0\xff", None), 2.5, -np.inf, True, 1 << 70], 3: (frozenset({1, 2}), {"x\n\ud800"}, b"")}
    value["types"] = DType.INT4, np.dtype("int16")
    keep(1, value)
    assert fetch(1, [Pair]) == value


def test_arrays_come_back_aligned_and_read_only():
    large = np.arange(3000, dtype=np.float32)
    arrays = [np.arange(6, dtype=np.int8).reshape(2, 3).T, np.zeros((0, 4)), np.array(True), large, large.view("i4")]
    keep(1, arrays)
    for actual, expected in zip(fetch(1), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert not actual.flags.writeable
        assert actual.ctypes.data % 64 == 0 or not actual.size


def test_a_class_that_the_reader_did_not_name_is_not_built():
    keep(1, Pair(1, 2))
    assert fetch(1) is None


def test_different_values_have_different_digests():
    zeros = np.zeros(4, np.uint8)
    values = [None, 0, 0.0, -0.0, False, "", b"", (), [], {}, set(), ((),), "0", (b"ab", b"c"), (b"a", b"bc")]
    values += [zeros, zeros + 1, zeros.view(np.int8), zeros.reshape(2, 2), Pair(0, 1), Pair(1, 0), ("Pair", 0, 1)]
    assert len(set(map(codec.digest, values))) == len(values)


def test_a_shared_buffer_is_hashed_once():
    weights = np.ones(10_000, np.uint8)
    assert len(codec.encode([weights[:] for _ in range(50)])[1]) == 1


def test_any_changed_byte_and_any_cut_is_a_miss(entries):
    keep(1, b"code")
    [path] = entries()
    sound = path.read_bytes()
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            path.write_bytes(damaged)
            assert fetch(1) is None
    path.write_bytes(sound)
    assert fetch(1) == b"code"


@pytest.mark.parametrize(
    "rest", [b"", b"abc", b"\xff" * 16, bytes(8), (1).to_bytes(8, "little") + b"\x09" + bytes(200)]
)
def test_another_format_with_a_right_checksum_is_a_miss(entries, rest):
    keep(1, b"code")
    [path] = entries()
    body = path.name.encode() + rest
    path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    assert fetch(1) is None


def test_an_entry_under_another_name_is_a_miss(entries):
    keep(1, b"long" * 100)
    keep(2, b"short")
    first, second = entries()
    first.replace(second)
    assert fetch(2) is None


@pytest.mark.unix
def test_only_the_user_has_access_whatever_the_umask(folder, entries):
    umask = os.umask(0)
    try:
        keep(1, b"code")
    finally:
        os.umask(umask)
    [path] = entries()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, path.parent, path)] == [0o700, 0o700, 0o600]


@pytest.mark.unix
def test_an_entry_that_others_could_write_is_replaced(entries):
    keep(1, b"code")
    [path] = entries()
    path.chmod(0o620)
    path.parent.chmod(0o777)
    assert fetch(1) is None
    keep(1, b"code")
    assert (fetch(1), stat.S_IMODE(path.parent.stat().st_mode)) == (b"code", 0o700)


@pytest.mark.unix
def test_another_users_folder_is_neither_believed_nor_filled(entries, monkeypatch):
    keep(1, b"code")
    [path] = entries()
    monkeypatch.setattr(store, "_USER", os.geteuid() + 1)
    path.parent.rename(path.parent.with_name(f"user-{store._USER}"))
    keep(2, b"more")
    assert (fetch(1), len(entries())) == (None, 1)


@pytest.mark.unix
@pytest.mark.parametrize("make", [getattr(os, "mkfifo", None), os.mkdir, lambda path: path.symlink_to("../../moved")])
def test_what_is_no_plain_file_is_a_miss(entries, tmp_path, make):
    keep(1, b"code")
    [path] = entries()
    path.rename(tmp_path / "moved")
    make(path)
    assert fetch(1) is None
    keep(1, b"code")
    assert entries() == [path]


def test_the_entries_used_longest_ago_make_room(folder, entries, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "1")
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(2_000_000))
    for key in (1, 2, 3):
        keep(key, bytes(300_000 - 1000 * key))
    for age, path in enumerate(entries()):
        os.utime(path, (age, age))
    fetch(1)
    keep(4, bytes(300_000))
    keep(5, bytes(1_000_000))  # could never fit, so it pushes nothing out
    assert [key for key in range(1, 6) if fetch(key)] == [1, 3, 4]
    assert (folder / "notes.txt").exists()


def test_a_large_entry_is_kept_for_its_use_without_being_touched(entries, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "1")
    monkeypatch.setattr(mapping, "FEWEST_BYTES", 100_000)
    for key in (1, 2):
        keep(key, bytes(400_000 - key))
    first, second = entries()
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    fetch(1)
    assert first.stat().st_mtime == 1
    keep(3, bytes(400_000))
    assert [key for key in (1, 2, 3) if fetch(key)] == [1, 3]


def test_the_number_of_entries_is_bounded(entries, monkeypatch):
    monkeypatch.setattr(store, "MOST_ENTRIES", 3)
    for key in range(6):
        keep(key, b"")
    assert len(entries()) == 3


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("a file")
    keep(1, b"code")
    assert (fetch(1), folder.read_text()) == (None, "a file")


@pytest.mark.unix
def test_a_write_that_runs_out_of_room_leaves_nothing(entries):
    script = """
        import resource
        from nnkiln.cache import DiskCache
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        cache = DiskCache("test")
        print(len(cache.remember(cache.name(1), lambda: bytes(50_000))))
    """
    assert (run_python(script, PYTHONDONTWRITEBYTECODE="1"), entries()) == ("50000", [])


def test_a_read_only_cache_still_serves(monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    keep(1, b"code")
    for name in ("utime", "mkdir", "replace", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    keep(2, b"more")
    assert (fetch(1), fetch(2)) == (b"code", None)


@pytest.mark.slow
def test_processes_that_write_read_and_trim_at_once_see_only_whole_entries(entries):
    script = """
        from nnkiln.cache import DiskCache
        cache = DiskCache("test")
        for turn in range(120):
            value = bytes([key := turn * turn % 11]) * 300_000
            assert cache.remember(cache.name(key), lambda: value) == value
    """
    for process in [start_python(script, NNKILN_CACHE_MB="1") for _ in range(3)]:
        output_of(process)
    assert 0 < sum(path.stat().st_size for path in entries()) <= 1_000_000
    assert not [path for path in entries() if path.suffix]


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_MB", "0")
    keep(1, b"code")
    assert (fetch(1), folder.exists()) == (None, False)


@pytest.mark.parametrize("size", ["-1", "1.5", "lots"])
def test_a_bad_size_is_refused(monkeypatch, size):
    monkeypatch.setenv("NNKILN_CACHE_MB", size)
    with pytest.raises(nnkiln.InputError, match="NNKILN_CACHE_MB"):
        fetch(1)


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("NNKILN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    keep(1, b"code")
    assert len(list(tmp_path.glob("nnkiln/*/*"))) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(environment, "VERSION", "99"),
        lambda patch: patch.setattr(np, "__version__", "99"),
        lambda patch: patch.setenv("NNKILN_ANYTHING", "1"),
    ],
)
def test_entries_depend_on_versions_and_settings(monkeypatch, change):
    keep(1, b"code")
    change(monkeypatch)
    assert fetch(1) is None


class Checkout:
    def __init__(self, folder, patch):
        self.source, self._patch = folder / "package" / "inner" / "module.py", patch
        self.source.parent.mkdir(parents=True)
        self.source.write_text("x = 1")
        patch.setattr(environment, "_PACKAGE", folder / "package")
        self.start_a_process()

    def start_a_process(self):
        self._patch.setattr(environment, "_FIRST_STAMPS", environment._source_stamps())
        self._patch.setattr(environment, "_source_digest", functools.cache(environment._source_digest.__wrapped__))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    return Checkout(tmp_path, monkeypatch)


def test_an_edited_source_file_stops_writes_and_then_reads(checkout):
    keep(1, b"old")
    checkout.source.write_text("x = 22")
    keep(2, b"mixed")
    assert (fetch(1), fetch(2)) == (b"old", None)
    checkout.start_a_process()
    assert fetch(1) is None


def test_new_time_stamps_change_nothing(checkout, entries):
    keep(1, b"code")
    for path in (checkout.source, *entries()):
        os.utime(path, (1, 1))
    checkout.start_a_process()
    assert fetch(1) == b"code"


def test_an_edit_that_keeps_size_and_time_stamp_is_seen(checkout):
    keep(1, b"old")
    before = checkout.source.stat()
    checkout.source.write_text("x = 2")
    os.utime(checkout.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    checkout.start_a_process()
    assert fetch(1) is None


def test_a_process_with_older_modules_reads_nothing_of_the_newer_ones(checkout, monkeypatch):
    older = environment._FIRST_STAMPS
    checkout.source.write_text("x = 22")
    checkout.start_a_process()
    keep(1, b"new")
    checkout.start_a_process()
    monkeypatch.setattr(environment, "_FIRST_STAMPS", older)
    assert fetch(1) is None
