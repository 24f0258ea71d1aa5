"""A pytest plugin, `-p support.sample`, that keeps what is likeliest to break with another Python, NumPy or Pillow.

That is every test of the code nearest to those, and a fixed share of the rest.
"""

import zlib

WHOLE = (
    "tests/tools/inputs/",
    "tests/graph/",
    "tests/litert/",
    "tests/tools/bench/",
    "tests/runtime/",
    "tests/cli/test_run_",
)
ONE_IN = 12


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if item.nodeid.startswith(WHOLE) or zlib.crc32(item.nodeid.encode()) % ONE_IN == 0
    ]
