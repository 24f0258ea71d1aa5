"""The context that the entry point takes: an array of pointer-sized words, one call's own."""

from enum import IntEnum, auto


class Slot(IntEnum):
    BASES = 0  # the table of addresses: the arena, then the arguments, then the constants
    PLACES = auto()
    SCRATCH = auto()  # the first thread's
    SCRATCH_BYTES = auto()  # from one thread's to the next
    POOL = auto()  # null for one thread
    SHARE = auto()  # the pool's function that runs a kernel
    PROFILE = auto()  # null, or two counters for each kernel: nanoseconds and calls
    CLOCK = auto()  # null, or clock_gettime
    CLOCK_ID = auto()
    POLL = auto()  # a Python function, which ends the run by returning nonzero
    NEXT_POLL = auto()  # by the clock
    STOPPED = auto()  # what it last returned
    KERNELS = auto()  # the addresses of those in other object files
    FLOAT_MODE = auto()  # for the kernel that is running: see `subnormals`
    RELEASE_GIL = auto()  # three functions of Python's, for `run_from_python`
    TAKE_GIL = auto()
    MAKE_INTEGER = auto()


class Header(IntEnum):
    """The words before each thread's scratch: see `polling`."""

    SPENT, CHECK, CONTEXT = range(-3, 0)


ARENA_BASE = 0
FIRST_ARGUMENT_BASE = 1
INTERRUPTED = -1  # the status of a run that was ended so
