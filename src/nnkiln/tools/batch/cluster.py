"""Workers on a Ray cluster. Inputs travel as bytes, so the machines need share no file system, only nnkiln."""

import logging
import os
import pickle
import pkgutil
import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from nnkiln._version import VERSION
from nnkiln.graph import BackendError, Error
from nnkiln.graph.errors import filtered_warnings
from nnkiln.runtime import FallbackWarning
from nnkiln.tools.batch.job import Done, Job
from nnkiln.tools.batch.sources import Item
from nnkiln.tools.batch.workers import WorkerLost

LOCAL = "local"
_PATIENCE_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # Ray's own choice is a third of the machine's memory


def connect(address: str, cores: int) -> Any:
    """The module `ray`, joined to the cluster at `address`. LOCAL starts one with `cores`, on the loopback address."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this means "no other machine"
    try:
        import ray
    except ImportError:
        raise BackendError("Ray is not installed; `pip install 'nnkiln[ray]'` to use --ray") from None
    start = partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        with filtered_warnings("ignore"):
            if address != LOCAL:
                _knock(address)
                start()
                return ray
            with _without_api_server():
                start(num_cpus=cores, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
    except (OSError, ValueError, RuntimeError, ImportError, AttributeError, OverflowError) as error:
        raise BackendError(f"cannot use Ray at {address!r}: {error}") from None
    return ray


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Without a dashboard, all that this server does is usage statistics.

    Even when they are off, it asks the clouds' metadata services where it is. Ray has no option to leave it out.
    """
    node = pkgutil.resolve_name("ray._private.node:Node")
    original, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = original


def _knock(address: str) -> None:
    """Ray would try a HOST:PORT at which nothing listens for many minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and "://" not in host:
        socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()


class RayWorkers:
    def __init__(self, job: Job, ray: Any, most: int | None, threads: int, uses_gpu: bool) -> None:
        self._ray, self._most, self._threads = ray, most, threads
        # Pickled here and passed in a list, or Ray would fetch and unpickle it for each task.
        self._job = [ray.put((VERSION, pickle.dumps(job)))]
        gpus = {"num_gpus": 0.25} if uses_gpu and ray.cluster_resources().get("GPU") else {}
        self._work = ray.remote(num_cpus=threads, max_retries=2, max_calls=0, **gpus)(_work)
        self._submitted: set[Any] = set()

    @property
    def count(self) -> int:
        """A cluster may grow and shrink."""
        return self._most or max(int(self._ray.cluster_resources().get("CPU", 0)) // self._threads, 1)

    def submit(self, items: Sequence[Item]) -> Callable[[], Done]:
        reference = self._work.remote(self._job, [item.fetched() for item in items])
        self._submitted.add(reference)
        return partial(self._result, reference)

    def recover(self) -> None:
        while self._submitted:
            self._ray.cancel(self._submitted.pop())

    def close(self) -> None:
        self._ray.shutdown()

    def _result(self, reference: Any) -> Done:
        errors = self._ray.exceptions
        try:
            done: Done = self._ray.get(reference)
        except (errors.WorkerCrashedError, errors.OutOfMemoryError, errors.NodeDiedError, errors.ObjectLostError):
            raise WorkerLost from None
        except (errors.RayError, ConnectionError) as error:
            if isinstance(cause := getattr(error, "cause", None), Error):
                raise cause from None
            last_line = str(cause or error).strip().rpartition("\n")[2]
            raise BackendError(f"Ray failed: {last_line}\nEach machine needs nnkiln {VERSION}.") from None
        finally:
            self._submitted.discard(reference)
        return done


_jobs: dict[Any, Job] = {}  # in a worker: the one that it has compiled


def _work(holder: list[Any], items: Sequence[Item]) -> Done:
    import ray

    if holder[0] not in _jobs:
        version, pickled = ray.get(holder[0])
        if version != VERSION:
            raise BackendError(f"a machine of the cluster has nnkiln {VERSION}, but this one has {version}")
        warnings.simplefilter("ignore", FallbackWarning)
        _jobs.clear()
        _jobs[holder[0]] = pickle.loads(pickled)
    return _jobs[holder[0]](items)
