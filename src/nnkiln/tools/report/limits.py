"""How near each kernel comes to the limit that binds it: the cores' peak of arithmetic, or the speed of memory."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from nnkiln.runtime.profile import Profile, Row

HEADING = "of limit>"
_SMALLEST_COPY, _PRIVATE_BYTES, _LARGEST_COPY = 128 << 10, 512 << 10, 128 << 20


class Limit(NamedTuple):
    kind: str  # "arithmetic" or "memory"
    share: float  # the time that the limit alone would take, over the kernel's

    def __str__(self) -> str:
        return f"{self.kind} {self.share:4.0%}"


class Limits:
    """They are measured when they are first needed. There are none for a device, or for the reference."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._weight_bytes = sum(row.weight_bytes / row.calls for row in profile if row.calls)

    def of(self, numbers: Sequence[int]) -> Limit | None:
        """Of some rows together. It is named after the limit that binds most of their time."""
        rows = [row for row in map(self._profile.__getitem__, numbers) if row.backend == "cpu" and row.seconds]
        if not rows:
            return None
        floors = list(map(self._floor, rows))
        bound = sum(row.seconds for row, (_, kind) in zip(rows, floors, strict=True) if kind == "arithmetic")
        seconds = sum(row.seconds for row in rows)
        return Limit("arithmetic" if 2 * bound > seconds else "memory", sum(least for least, _ in floors) / seconds)

    def cell(self, numbers: Sequence[int]) -> str:
        return str(self.of(numbers) or "")

    def _floor(self, row: Row) -> tuple[float, str]:
        """Weights come from wherever all the model's fit, and the rest from wherever this kernel's does."""
        threads, others = self._profile.threads, row.bytes_moved - row.weight_bytes
        moving = others / _bandwidth(others / row.calls, threads)
        moving += row.weight_bytes / _bandwidth(self._weight_bytes, threads) if row.weight_bytes else 0
        multiplying = row.multiply_adds / (threads * _peak_for(row, threads)) if row.arithmetic else 0
        return max((moving, "memory"), (multiplying, "arithmetic"))


@cache
def core_peaks() -> dict[str, float]:
    from nnkiln.tools.bench.peak import peaks

    return peaks(seconds=0.05)


def _peak_for(row: Row, threads: int) -> float:
    """A matrix unit's counts only for a kernel that uses it. A chain's name does not say, but its speed may."""
    from nnkiln.tools.bench.peak import VECTORS

    vectors = core_peaks().get(VECTORS, 0) if row.arithmetic == "int8" and "matrix" not in row.kernel else 0
    return vectors if row.multiply_adds_per_second < threads * vectors else core_peaks()[row.arithmetic]


def _bandwidth(nbytes: float, threads: int) -> float:
    """Only what fits the cores' own caches is taken to gain from more of them."""
    from nnkiln.tools.bench.peak import bandwidth

    size = _SMALLEST_COPY
    while 4 * size <= min(nbytes, _LARGEST_COPY):
        size *= 4
    return bandwidth(size) * (threads if size <= _PRIVATE_BYTES * threads else 1)
