"""Memory that holds constants, inputs and outputs: a mapped file, or an allocation for stated roles."""

import mmap
import os
import stat
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from nnkiln.graph import Array, Shape
from nnkiln.nnapi.codes import ResultCode
from nnkiln.nnapi.errors import (
    Error,
    bad_data,
    listed,
    require_data,
    require_object,
    require_state,
    unsigned,
    with_result_codes,
)
from nnkiln.nnapi.operands import Operand, OperandType, merged, same_elements
from nnkiln.runtime.mirrors import Mirror


class HasRoles(ABC):
    """A `Compilation`, as memory knows it. Its models hold memory in turn."""

    _finished_plan: object

    @abstractmethod
    def _operand(self, kind: str, index: int) -> Operand: ...


@dataclass(frozen=True)
class Role:
    compilation: weakref.ref[HasRoles]
    kind: str  # "input" or "output"
    index: int


def _alike(a: Operand, b: Operand) -> bool:
    return same_elements(a.type, b.type) and a.channels == b.channels


class MemoryDesc:
    """Says which inputs and outputs of which compilations a `Memory` is for."""

    def __init__(self) -> None:
        self._roles: set[Role] = set()
        self._operand: Operand | None = None
        self._dimensions: Shape = ()
        self._finished = False

    def add_input_role(self, compilation: HasRoles, index: int, frequency: float = 1.0) -> None:
        self._add_role(compilation, "input", index, frequency)

    def add_output_role(self, compilation: HasRoles, index: int, frequency: float = 1.0) -> None:
        self._add_role(compilation, "output", index, frequency)

    def set_dimensions(self, dimensions: Shape) -> None:
        """Fill in sizes that the roles leave open."""
        self._require_open()
        sizes = tuple(unsigned(size, "a size") for size in listed(dimensions, "dimensions"))
        self._dimensions = self._merged(sizes, self._operand)

    def finish(self) -> None:
        self._require_open()
        require_data(self._roles, "the descriptor has no role")
        self._finished = True

    def _require_open(self) -> None:
        require_state(not self._finished, "the descriptor is finished")

    def _add_role(self, compilation: HasRoles, kind: str, index: int, frequency: float) -> None:
        require_object(compilation, HasRoles, "Compilation")
        self._require_open()
        require_data(compilation._finished_plan, "the compilation of a role must be finished")
        role, operand = Role(weakref.ref(compilation), kind, index), compilation._operand(kind, index)
        require_data(role not in self._roles, f"{kind} {index} of this compilation is a role already")
        is_share = isinstance(frequency, Real) and 0 < float(frequency) <= 1
        require_data(is_share, f"the frequency must be above 0 and at most 1, not {frequency}")
        if self._operand and not _alike(operand, self._operand):
            raise bad_data(f"{operand} differs in type or scale from {self._operand}, an earlier role")
        self._dimensions = self._merged(operand.type.dimensions, operand)
        self._operand = Operand(operand.index, operand.type, channels=operand.channels)
        self._roles.add(role)

    def _merged(self, dimensions: Shape, operand: Operand | None) -> Shape:
        result = merged(self._dimensions, dimensions)
        if result is None:
            raise bad_data(f"the dimensions {list(dimensions)} contradict the earlier {list(self._dimensions)}")
        require_data(not result or operand is None or operand.type.is_tensor, f"{operand} is a scalar")
        return result


class Memory:
    """Make one with `from_fd` or `from_desc`. It lasts while anything uses it."""

    def __init__(self, raw: Array, operand: Operand | None = None, roles: frozenset[Role] = frozenset()) -> None:
        self._raw = raw
        self._operand = operand  # what memory from a descriptor holds
        self._roles = roles
        self._initialized = operand is None
        self._mirror = Mirror(raw) if operand else None  # only such memory may leave the host

    @classmethod
    def from_fd(cls, size: int, protect: int, fd: int, offset: int = 0) -> "Memory":
        """Map `size` bytes of a file. `protect` is made of `mmap.PROT_READ` and `mmap.PROT_WRITE`."""
        size, protect = unsigned(size, "the size"), unsigned(protect, "the protection")
        fd, offset = unsigned(fd, "the descriptor"), unsigned(offset, "the offset")
        require_data(size, "memory needs a size")
        require_data(not protect & ~(mmap.PROT_READ | mmap.PROT_WRITE), f"{protect} is no protection of data")
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        try:
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode) and offset + size > status.st_size:
                raise bad_data(f"{size} bytes at the offset {offset} lie past the end of a file of {status.st_size}")
            mapping = mmap.mmap(fd, skipped + size, mmap.MAP_SHARED, protect | mmap.PROT_READ, offset=offset - skipped)
        except (OSError, OverflowError) as error:
            raise bad_data(f"the descriptor {fd} cannot be mapped: {error}") from None
        return cls(np.frombuffer(mapping, np.uint8, size, skipped))

    @classmethod
    def from_desc(cls, desc: MemoryDesc) -> "Memory":
        """Memory for the descriptor's roles alone. An execution or `copy_to` must fill it before it is read.

        Its contents stay on the device that wrote or read them, until the host or another device needs them.
        """
        require_object(desc, MemoryDesc)
        require_state(desc._finished, "the descriptor is not finished")
        assert desc._operand is not None
        declared = desc._operand.type
        type = OperandType(declared.code, desc._dimensions, declared.scale, declared.zero_point)
        if not type.nbytes:
            raise Error(ResultCode.OP_FAILED, f"the size of {type} is not known: set the descriptor's dimensions")
        with with_result_codes():
            return cls(np.zeros(type.nbytes, np.uint8), replace(desc._operand, type=type), frozenset(desc._roles))

    def copy_to(self, destination: "Memory") -> None:
        """Copy all of this memory to another of the same size."""
        require_object(destination, Memory)
        if destination is self:
            return
        ours, theirs = self._operand, destination._operand
        destination._mark(written=False)
        require_data(self._initialized, "nothing has been written to the source")
        require_data(destination._raw.flags.writeable, "the destination is read-only")
        if ours and theirs and not (_alike(ours, theirs) and ours.type == theirs.type):
            raise bad_data(f"the source holds {ours.type} and the destination {theirs.type}, or their scales differ")
        size, room = self._raw.size, destination._raw.size
        require_data(size == room, f"the source has {size} bytes and the destination {room}")
        with with_result_codes():
            if self._mirror and destination._mirror:
                self._mirror.copy_to(destination._mirror)
            else:
                (self._mirror or Mirror(self._raw)).copy_into(destination._raw)
                if destination._mirror:
                    destination._mirror.written()
        destination._mark(written=True)

    def _mark(self, written: bool) -> None:
        self._initialized = written or self._operand is None

    def _region(self, offset: int, length: int, role: Role | None = None) -> Array:
        """The bytes for an input or an output, or, without a role, for a constant."""
        offset, length = unsigned(offset, "the offset"), unsigned(length, "the length")
        if self._operand is not None:
            require_data(role in self._roles, "memory from a descriptor serves only the roles that it was made for")
            require_data(not offset and not length, "memory from a descriptor is used whole: pass 0 and 0")
            return self._raw
        fits = length > 0 and offset + length <= self._raw.size
        require_data(fits, f"{length} bytes at the offset {offset} are no part of a memory of {self._raw.size}")
        return self._raw[offset : offset + length]
