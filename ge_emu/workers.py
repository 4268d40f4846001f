"""Objects that do a share of some work, in this process or as Ray actors that can be replaced."""

import contextlib
import os
import pickle
import site
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ge_emu.errors import GeError

Arguments = tuple[Any, ...]

_MAX_REPLACEMENTS = 5  # in a row, for one call
_MIN_JOURNAL_BYTES = 2**24
_MAX_JOURNAL_CALLS = 1000


class Workers:
    """One `make(*arguments)` for each of `shares`. `ray` is False, True or a cluster's address."""

    def __init__(
        self, make: Callable[..., Any], shares: Sequence[Arguments], ray: bool | str = False
    ) -> None:
        self._local = [] if ray else [make(*arguments) for arguments in shares]
        self._actors: list[_Actor] = []
        if ray:
            runtime = connect(ray)
            self._actors = [_Actor(runtime, make, arguments) for arguments in shares]

    def __len__(self) -> int:
        return len(self._local or self._actors)

    def call(
        self, method: str, arguments: Sequence[Arguments] | None = None, changes: bool = False
    ) -> list[Any]:
        """Call the method of each. One that `changes` its object is repeated on a replacement."""
        arguments = arguments or [()] * len(self)
        if self._local:
            return [getattr(worker, method)(*own) for worker, own in zip(self._local, arguments)]
        for actor, own in zip(self._actors, arguments):
            actor.submit(method, own, changes)
        return [actor.result() for actor in self._actors]


class Worker:
    """What runs in an actor's process."""

    def __init__(self, make: Callable[..., Any], arguments: Arguments) -> None:
        self._object = make(*arguments)

    def call(self, method: str, arguments: bytes) -> Any:
        return getattr(self._object, method)(*pickle.loads(arguments))

    def snapshot(self) -> tuple[bytes, None]:
        """The second result shows that it was taken, with no need to fetch the first."""
        return pickle.dumps(self._object), None

    def restore(self, snapshot: bytes) -> None:
        self._object = pickle.loads(snapshot)


class _Actor:
    """Its arguments and last snapshot wait in Ray's object store, which outlives its process."""

    def __init__(self, ray: Any, make: Callable[..., Any], arguments: Arguments) -> None:
        self._ray, self._make, self._arguments = ray, make, ray.put(arguments)
        self._snapshot: Any = None
        self._journal: list[tuple[str, bytes]] = []  # the changes since the snapshot
        self._journal_bytes = self._bytes_before_snapshot = 0
        self._start()

    def _start(self) -> None:
        # An actor that holds a CPU would wait forever if there were more shares than cores.
        actor = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Worker)
        self.handle = actor.remote(self._make, self._arguments)

    def submit(self, method: str, arguments: Arguments, changes: bool) -> None:
        # Growing with all that was ever sent, the limit keeps snapshots to a share of the work.
        limit = max(_MIN_JOURNAL_BYTES, min(self._bytes_before_snapshot // 4, 2**28))
        if self._journal_bytes > limit or len(self._journal) > _MAX_JOURNAL_CALLS:
            self._take_snapshot()
        self._call, self._changes = (method, pickle.dumps(arguments)), changes
        if changes:
            self._journal.append(self._call)
            self._journal_bytes += len(self._call[1])
        self._pending = self.handle.call.remote(*self._call)

    def _take_snapshot(self) -> None:
        snapshot, taken = self.handle.snapshot.options(num_returns=2).remote()
        # If the actor has died, the next call replaces it from the older snapshot.
        with contextlib.suppress(self._ray.exceptions.RayActorError):
            self._ray.get(taken)
            self._bytes_before_snapshot += self._journal_bytes
            self._snapshot, self._journal, self._journal_bytes = snapshot, [], 0

    def result(self) -> Any:
        errors = self._ray.exceptions
        for _ in range(_MAX_REPLACEMENTS):
            try:
                if self._pending is None:
                    self._replace()
                return self._ray.get(self._pending)
            except errors.RayTaskError as error:
                if isinstance(error.cause, GeError):
                    raise error.cause from None
                raise GeError(f"a Ray worker failed: {error.cause!r}") from error
            except errors.RayActorError as error:
                self._pending, last = None, error
            except errors.RayError as error:
                raise GeError(f"Ray failed; go on from the last save: {error}") from error
        raise GeError(f"a Ray worker died {_MAX_REPLACEMENTS} times in a row: {last}")

    def _replace(self) -> None:
        self._ray.kill(self.handle)
        self._start()
        if self._snapshot is not None:
            self._ray.get(self.handle.restore.remote(self._snapshot))
        calls = self._journal if self._changes else [*self._journal, self._call]
        self._pending = [self.handle.call.remote(*call) for call in calls][-1]


def connect(where: bool | str) -> Any:
    """The `ray` module, connected. A connection that this process has already is kept."""
    try:
        import ray
    except ImportError as error:
        raise GeError("this needs Ray: pip install 'ge-emu[ray]'") from error
    if not ray.is_initialized():
        try:
            if isinstance(where, str):
                ray.init(address=where, logging_level="ERROR", log_to_driver=False)
            else:
                with _off_the_network():
                    ray.init(
                        address="local",
                        include_dashboard=False,
                        logging_level="ERROR",
                        log_to_driver=False,
                    )
        except (OSError, ValueError, RuntimeError) as error:
            raise GeError(f"cannot reach Ray: {error}") from error
    return ray


@contextlib.contextmanager
def _off_the_network() -> Iterator[None]:
    """For a local instance: it listens on loopback alone, and reports to nobody."""
    from ray._private import ray_constants

    before, is_cluster = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs,
    # unless its home has a cluster's configuration.
    home = tempfile.TemporaryDirectory(prefix="ge-emu-ray-")
    _homes.append(home)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    changes = {
        "HOME": home.name,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    os.environ.update(changes)
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = is_cluster
        for name in changes:
            del os.environ[name]
        os.environ.update({name: before[name] for name in changes.keys() & before.keys()})


_homes: list[tempfile.TemporaryDirectory[str]] = []  # removed when the process ends
