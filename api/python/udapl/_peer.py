"""Peers, and the batches that run on them."""

from __future__ import annotations

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from . import _native
from ._batch import Batch
from ._resource import Resource
from ._waiting import Deadline, StartedWait, wait, wait_async

Bytes = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Path:
    """One way to a peer. Batches use all the paths of the best transport that is up."""

    name: str
    """Its provider, and the peer's address on it."""
    transport: str
    """One of 'shm', 'rdma' and 'tcp'."""
    up: bool
    nbytes: int
    """What this side's batches have moved on it."""
    retries: int
    """The requests that had to be repeated because it went down."""
    speed: float
    """Bytes per second while it was recently busy."""
    cause: str
    """Why it last went down, if it ever has."""


class Transfer(Resource):
    """One run of a batch, from `Peer.start`. It goes on whether or not anything refers to it.

    Closing it aborts it if it is still running, waits until it has stopped, and raises nothing.
    """

    def __init__(self, call: _native.Call[None]) -> None:
        self._call = call

    def done(self) -> bool:
        """Whether it has an outcome, which `wait` then gives at once."""
        return self._call.poll()

    def cancel(self) -> None:
        """Has it stop. `wait` then ends within 0.1 s, with `AbortedError` unless it had finished first."""
        self._call.cancel()

    def wait(self) -> None:
        """Waits for its outcome. Ctrl-C aborts it."""
        wait(self._call)

    def wait_async(self) -> Coroutine[Any, Any, None]:
        """The asyncio form of `wait`. Cancelling the task aborts it."""
        return StartedWait(self._call)

    def _stop(self) -> list[_native.Call[None]]:
        return [self._call] if self._call.cancel() else []


class Peer(Resource):
    """Another agent, and all the paths to it. Either side can run batches.

    Closing it aborts its running batches, tells the peer, and disconnects. That takes about a second at most.
    """

    def __init__(self, native: _native.Peer, agent: object) -> None:
        self._native = native
        # It holds the loans that this peer may use.
        self._agent = agent
        self._started: set[_native.Call[None]] = set()
        self._prune_at = 16

    def run(self, batch: Batch, *, notify: Bytes | None = None, timeout: float | None = None) -> None:
        """Runs a batch to its end. The peer gets `notify`, of up to 4,096 bytes, once and after all the data.

        A timeout or Ctrl-C aborts it. However this call ends, the batch no longer touches this side's memory.
        """
        wait(self._run(batch, notify, timeout))

    async def run_async(self, batch: Batch, *, notify: Bytes | None = None, timeout: float | None = None) -> None:
        """The asyncio form of `run`. Cancelling the task aborts the batch, which has stopped when the task ends."""
        await wait_async(self._run(batch, notify, timeout))

    def start(self, batch: Batch, *, notify: Bytes | None = None, timeout: float | None = None) -> Transfer:
        """Starts a batch as `run` does, and returns at once."""
        call = self._run(batch, notify, timeout)
        # A call that is dropped is cancelled.
        self._started.add(call)
        if len(self._started) >= self._prune_at:
            self._started.difference_update([started for started in self._started.copy() if started.poll()])
            self._prune_at = 16 + 2 * len(self._started)
        return Transfer(call)

    def _run(self, batch: Batch, notify: Bytes | None, timeout: float | None) -> _native.Call[None]:
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be a udapl.Batch, not '{type(batch).__name__}'")
        batch._memory._check_open()
        call = self._native.run(batch._native, None if notify is None else _as_bytes(notify), timeout)
        batch._memory._transfers.add(call)
        return call

    def notify(self, notification: Bytes, *, timeout: float | None = None) -> None:
        """Sends up to 4,096 bytes, and waits until the peer's library has them. These keep their order."""
        deadline = Deadline(timeout, "confirmation")
        wait(self._native.notify(_as_bytes(notification)), deadline)

    async def notify_async(self, notification: Bytes, *, timeout: float | None = None) -> None:
        """The asyncio form of `notify`."""
        deadline = Deadline(timeout, "confirmation")
        await wait_async(self._native.notify(_as_bytes(notification)), deadline)

    def notification(self, *, timeout: float | None = None) -> bytes | None:
        """Waits for the peer's next notification, or for None once either side has closed.

        A wait that times out or is interrupted loses none.
        """
        return wait(self._native.notification(), Deadline(timeout, "notification"))

    async def notification_async(self, *, timeout: float | None = None) -> bytes | None:
        """The asyncio form of `notification`."""
        return await wait_async(self._native.notification(), Deadline(timeout, "notification"))

    def paths(self) -> list[Path]:
        """Its paths, with their states and counters."""
        return [Path(*fields) for fields in self._native.paths()]

    def _stop(self) -> list[_native.Call[None]]:
        return [self._native.close()]

    def __repr__(self) -> str:
        return f"<udapl.Peer by {', '.join(path.name for path in self.paths() if path.up) or 'no path'}>"


def _as_bytes(notification: Bytes) -> bytes:
    try:
        return bytes(memoryview(notification))
    except TypeError:
        raise TypeError(f"a notification is bytes, not '{type(notification).__name__}'") from None
