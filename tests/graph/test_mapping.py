"""A mapped file keeps its first contents, whatever happens to the file."""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.processes import run_python

import nnkiln
from nnkiln.formats.files import read_file
from nnkiln.graph import mapping

CONTENTS = np.random.default_rng(0).bytes(mapping.FEWEST_BYTES + 5)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENTS)
    if not isinstance(read_file(tmp_path / "file").base, mapping.MappedFile):
        pytest.skip("this system or its disk gives no leases")
    return tmp_path / "file"


def resident_kilobytes(path):
    regions = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1:]
    return sum(int(region.split("Rss:")[1].split()[0]) for region in regions)


def in_another_process(statement):
    return lambda path: subprocess.run([sys.executable, "-c", f"import os, sys; {statement}", path], check=True)


def write_in_place(path):
    with path.open("r+b") as stream:
        stream.write(bytes(100_000))


def replace(path):
    path.with_name("other").write_bytes(b"other")
    path.with_name("other").replace(path)


@pytest.mark.parametrize(
    "change",
    [
        Path.unlink,
        replace,
        write_in_place,
        lambda path: os.truncate(path, 9),
        in_another_process("open(sys.argv[1], 'wb').write(b'new')"),
        in_another_process("import mmap; mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)[:4] = b'new!'"),
    ],
)
def test_the_bytes_stay(path, change):
    first, second = read_file(path), read_file(path)
    os.utime(path)
    change(path)
    mapping.release(first)
    assert first.tobytes() == second.tobytes() == CONTENTS
    assert not mapping.LOST


def test_a_file_that_is_open_for_writing_is_copied(path):
    with path.open("r+b") as stream:
        data = read_file(path)
        stream.truncate(0)
    assert data.tobytes() == CONTENTS


def test_pages_that_were_passed_over_are_not_resident(path):
    data = read_file(path)
    assert b"".join(map(bytes, mapping.passing_over(data))) == CONTENTS
    assert resident_kilobytes(path) < 100
    data.sum()
    assert resident_kilobytes(path) >= len(CONTENTS) // 1024


def test_a_mapping_and_its_descriptor_go_with_the_last_view(path):
    gc.collect()
    before = len(list(Path("/proc/self/fd").iterdir()))
    view = read_file(path)[-5:]
    assert view.tobytes() == CONTENTS[-5:]
    del view
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert len(list(Path("/proc/self/fd").iterdir())) == before


@pytest.mark.parametrize("parent_ends", [False, True])
def test_a_forked_child_has_its_own_lease(path, parent_ends):
    script = f"""
        import os, pathlib, sys, time, zlib
        from nnkiln.formats.files import read_file
        data, (ready, says) = read_file(pathlib.Path(sys.argv[1])), os.pipe()
        if child := os.fork():
            os.read(ready, 1)
            {parent_ends} or os.waitpid(child, 0)
            print(zlib.crc32(data), flush=True)
        else:
            os.write(says, b"!")
            time.sleep(0.3)
            start = time.monotonic()
            open(sys.argv[1], "wb").close()
            assert time.monotonic() - start < 20
            print(zlib.crc32(data), flush=True)
    """
    first, second = run_python(script, path).split()
    assert first == second


def test_a_file_that_changed_unannounced_is_an_error(path):
    data = read_file(path)
    time.sleep(0.1)  # for the watcher to have had its first look
    mapping._end_lease(data.base._leases[0])  # as the kernel does to a stopped process
    path.write_bytes(b"new")
    data.base.yield_to_any_writer()
    assert data[-1] == 0
    with pytest.raises(nnkiln.ExecutionError, match="was overwritten"):
        mapping.check_files([data[5:]])
    del data
    gc.collect()
    assert not mapping.LOST
