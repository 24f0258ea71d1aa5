"""A compiled program as plain data: the source, the driver's binary, the weights, and what to launch.

The arena holds the temporaries. A kernel takes each input, output and state as a buffer and an offset, so that it may
lie wherever a call has it. It takes its large constants in the same way, so that programs can share each of them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.graph import Array
from nnkiln.graph.formulas import Formulas, Word, filled
from nnkiln.graph.frozen import frozen

ALIGNMENT = 256  # of every buffer, and the unit of the offsets that kernels take
STATUS_ARGUMENT = -1  # in place of a position, for the word that tells which kernel failed
WEIGHTS_ARGUMENT = -2  # likewise for the first of an image's weights; the others count down from it
LONG_WORK = 1 << 28  # operations that the slowest device does in well under a second


@frozen
class Launch:
    number: int  # of its record
    function: str
    groups: int
    items: int  # in each group
    offsets: tuple[int, ...]
    numbers: tuple[int, ...]  # that it takes after the offsets, as signed 32-bit integers
    arguments: tuple[int, ...]  # the positions among the program's of those that it takes after the numbers
    work: int  # roughly, in operations
    tiled: tuple[Problem, Tile] | None = None  # of a contraction

    @property
    def sizes(self) -> tuple[tuple[int], tuple[int]]:
        """Global and local, as OpenCL takes them."""
        return (self.groups * self.items,), (self.items,)


@frozen
class Repeat:
    """A loop whose count is known, so that the host need not wait for its condition."""

    count: int
    body: tuple["Command", ...]


@frozen
class Place:
    argument: int | None  # None for the arena
    offset: int = 0


@frozen
class Branch:
    condition: Place  # of its byte
    then: tuple["Command", ...]
    otherwise: tuple["Command", ...]


@frozen
class Loop:
    condition: Place
    test: tuple["Command", ...]
    body: tuple["Command", ...]


@frozen
class Link:
    whole: Place
    piece: int  # where it is in the arena
    image_bytes: int


@frozen
class Pieces:
    """`body` takes so many `images` of a `batch` at a time. The last piece may overlap the one before it."""

    batch: int
    images: int
    taken: tuple[Link, ...]
    given: tuple[Link, ...]
    body: tuple["Command", ...]

    @property
    def starts(self) -> list[int]:
        return [min(start, self.batch - self.images) for start in range(0, self.batch, self.images)]


Command: TypeAlias = Launch | Repeat | Branch | Loop | Pieces


@frozen
class Argument:
    nbytes: int
    is_sent: bool  # whole, that is, and not by `Pieces`
    is_fetched: bool


@frozen(eq=False)
class Image:
    source: str  # empty if there is nothing to launch
    binary: bytes
    weights: Mapping[str, Array]  # by `cache.weights.name_of`; the first has the small constants side by side
    arguments: tuple[Argument, ...]  # but for the states
    arena_bytes: int
    commands: tuple[Command, ...]
    kernels: tuple[KernelRecord, ...]
    allocations: tuple[Allocation, ...]
    formulas: Formulas | None = None  # of a general program, which has a Word wherever a number depends on its sizes

    def in_words(self) -> "Image":
        """With a Word in place of each Size."""
        formulas, plain = Formulas.of(self)
        return replace(plain, formulas=formulas) if formulas.words else self

    def at(self, symbols: Sequence[int]) -> "Image":
        """For these values of its program's symbols. A launch may then have no groups."""
        return filled(replace(self, formulas=None), self.formulas.at(symbols)) if self.formulas else self


KINDS = (
    Image, Argument, Launch, Repeat, Place, Branch, Loop, Link, Pieces, KernelRecord, Allocation, Formulas, Word,
    Problem, Tile,
)  # fmt: skip


def launches_in(commands: Iterable[Command]) -> Iterator[Launch]:
    for command in commands:
        match command:
            case Launch():
                yield command
            case Repeat(body=body) | Pieces(body=body):
                yield from launches_in(body)
            case Branch(_, first, second) | Loop(_, first, second):
                yield from launches_in(first + second)
