"""Where a run's time went, as `Network.profile` returns it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nnkiln.backends.records import Allocation
from nnkiln.graph import Shape
from nnkiln.graph.text import spelled_out

OUTSIDE = "outside kernels"
HEADINGS = ("#>", "operators", "shapes", "kernel", "us>", "share>", "GMAC/s>", "bytes>")  # ">" aligns to the right


class Operator(NamedTuple):
    subgraph: int
    number: int  # in its subgraph
    name: str

    def __str__(self) -> str:
        return f"{self.name} {f'{self.subgraph}:' if self.subgraph else ''}{self.number}"


@dataclass(frozen=True)
class Row:
    """A kernel, or an operator on the reference back end. Times and counts are for all its calls in one run."""

    kernel: str
    backend: str
    operators: tuple[Operator, ...] = ()
    tensor: str = ""  # the name of the last operator's output
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    calls: float = 1
    seconds: float = 0
    share: float = 0
    multiply_adds: int = 0
    bytes_moved: int = 0
    weight_bytes: int = 0  # the part of those that is constants
    arithmetic: str = ""  # of its multiply-adds: "float", "int8" or "int16"

    @property
    def op(self) -> str:
        return " + ".join(map(str, self.operators))

    @property
    def multiply_adds_per_second(self) -> float:
        return self.multiply_adds / self.seconds if self.seconds else 0.0

    @property
    def shapes(self) -> str:
        ends = self.input_shapes, self.output_shapes
        texts = (" ".join("x".join(map(str, shape)) or "scalar" for shape in shapes) for shapes in ends)
        return " -> ".join(filter(None, texts))


@dataclass(frozen=True, repr=False)
class Profile:
    """Iterates over its rows. They are in the order of execution, and the last holds the time outside kernels."""

    rows: tuple[Row, ...]
    seconds: float  # of a whole run, and so the sum of the rows
    runs: int
    threads: int
    device: str  # empty for the CPU
    arena_bytes: int
    _allocations: tuple[Allocation, ...]  # their kernels are numbered as the rows are

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __repr__(self) -> str:
        lines = [[heading.removesuffix(">") for heading in HEADINGS], *table_of(self)]
        lines = [list(map(spelled_out, line)) for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        styles = [f"{'>' * heading.endswith('>')}{width}" for heading, width in zip(HEADINGS, widths, strict=True)]
        return "\n".join("  ".join(map(format, line, styles)).rstrip() for line in lines)


def allocations_of(profile: Profile) -> tuple[Allocation, ...]:
    return profile._allocations


def table_of(profile: Profile) -> list[list[str]]:
    """The cells under HEADINGS, with the whole run last."""
    work, traffic = sum(row.multiply_adds for row in profile), sum(row.bytes_moved for row in profile)
    whole = Row("whole run", "", seconds=profile.seconds, share=1, multiply_adds=work, bytes_moved=traffic)
    return [cells_of(number, row) for number, row in enumerate([*profile, whole])]


def cells_of(number: int, row: Row) -> list[str]:
    return [
        str(number) if row.backend else "",
        row.op,
        row.shapes,
        row.kernel if row.calls == 1 else f"{row.kernel} ({row.calls:.6g} calls)",
        f"{1e6 * row.seconds:,.2f}",
        f"{row.share:.1%}",
        f"{row.multiply_adds_per_second / 1e9:.1f}" if row.multiply_adds else "",
        f"{row.bytes_moved:,}" if row.bytes_moved else "",
    ]
