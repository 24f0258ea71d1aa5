"""Work in the background, and fences: file descriptors that become readable when something has happened."""

import os
import select
import socket
import threading
import weakref
from collections.abc import Callable

from nnkiln.nnapi.codes import ResultCode
from nnkiln.nnapi.errors import Error, as_error, bad_data, require_data


class _Fence:
    """Owns a descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def wait(self) -> None:
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        if poller.poll()[0][1] & (select.POLLERR | select.POLLNVAL):
            raise Error(ResultCode.OP_FAILED, "the fence is in an error state")


class _Signal:
    """Makes a fence that, like Android's, polls as readable on success and with POLLERR on failure.

    A socket is in error when its peer closes with unread data.
    """

    def __init__(self) -> None:
        self._waiting, self._peer = socket.socketpair()
        self._waiting.send(b"?")
        self.fence = _Fence(os.dup(self._waiting.fileno()))

    def give(self, succeeded: bool) -> None:
        with self._waiting:
            with self._peer:
                if succeeded:
                    self._peer.recv(1)
            self._waiting.shutdown(socket.SHUT_RD)  # a forked child may hold the peer open


class Event:
    """The end of a computation that `Execution` started, or the signal of a fence."""

    def __init__(self) -> None:
        self._fence: _Fence | None = None
        self._thread: threading.Thread | None = None
        self._failure: list[Error] = []

    @classmethod
    def from_sync_fence_fd(cls, fd: int) -> "Event":
        """The event of `fd` becoming readable, such as an eventfd or a pipe. The caller keeps `fd`."""
        require_data(isinstance(fd, int) and 0 < fd < 1 << 31, f"{fd} is no descriptor of a fence")
        event = cls()
        try:
            event._fence = _Fence(os.dup(fd))
        except OSError as error:
            raise bad_data(f"the descriptor {fd} cannot be used: {error.strerror}") from None
        return event

    @classmethod
    def _start(cls, work: Callable[[], None], fenced: bool) -> "Event":
        event = cls()
        failure, signal = event._failure, _Signal() if fenced else None

        def run() -> None:
            try:
                work()
            except Exception as error:
                failure.append(Error(*as_error(error).args))  # without the traceback, which holds the buffers
            if signal:
                signal.give(succeeded=not failure)

        # A daemon, so that a fence that never signals cannot keep the process from ending.
        event._fence = signal.fence if signal else None
        event._thread = threading.Thread(target=run, name="nnapi", daemon=True)
        event._thread.start()
        return event

    def wait(self) -> None:
        """Block until the event has happened. Raises the error of a computation that failed."""
        self._join()
        if self._failure:
            raise Error(*self._failure[0].args)
        if self._fence and not self._thread:
            self._fence.wait()

    def sync_fence_fd(self) -> int:
        """A new descriptor that becomes readable with the event. The caller closes it."""
        if self._fence is None:
            raise bad_data("only an event made from a fence, or by starting with dependencies, has a fence")
        return os.dup(self._fence.descriptor)

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
