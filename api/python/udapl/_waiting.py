"""Waits for native calls, on a thread or in an event loop.

Both wait on a file descriptor, in Python's own calls, which release the GIL and run signal handlers.
"""

from __future__ import annotations

import asyncio
import select
import threading
import time
import weakref
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

from . import _native
from ._errors import Error, InvalidError, TimedOutError

T = TypeVar("T")

# poll() takes an int of milliseconds.
_LONGEST_POLL = 86_400.0


_is_exiting = False


def note_exit() -> None:
    """From now on a daemon thread gets no outcome. Its traceback could abort an interpreter that is finalising."""
    global _is_exiting
    _is_exiting = True


def _is_left_behind() -> bool:
    return _is_exiting and threading.current_thread().daemon


class Deadline:
    def __init__(self, timeout: float | None, awaited: str) -> None:
        if timeout is not None and not timeout >= 0:
            raise InvalidError(f"a timeout is a number of seconds from 0 up, not {timeout}")
        self._at = float("inf") if timeout is None else time.monotonic() + timeout
        self._awaited = awaited

    def time_left(self) -> float:
        left = self._at - time.monotonic()
        if left <= 0:
            raise TimedOutError(f"no {self._awaited} came in time")
        return min(left, _LONGEST_POLL)


_NEVER = Deadline(None, "outcome")


def _succeeded_anyway(call: _native.Call[object], interruption: BaseException) -> bool:
    """Whether a batch that has stopped counts as a success. If it is in doubt, the interruption says so."""
    try:
        call.result()
    except Error as error:
        if error.in_doubt:
            interruption.add_note(f"udapl: {error}")
            if isinstance(interruption, Error):
                interruption.in_doubt = True
        return False
    return isinstance(interruption, TimedOutError)


def finish(call: _native.Call[object], deadline: Deadline = _NEVER) -> None:
    """Blocks until the call has an outcome."""
    wakeups, poller = _native.Wakeups(), select.poll()
    poller.register(wakeups, select.POLLIN)
    while not call.poll(wakeups):
        poller.poll(1000 * deadline.time_left())
        wakeups.take()


def wait(call: _native.Call[T], deadline: Deadline = _NEVER) -> T:
    """Gives the call's outcome. If the wait is interrupted, a batch has stopped before that is raised."""
    try:
        finish(call, deadline)
    except BaseException as interruption:
        if not call.cancel():
            raise
        finish(call)
        if not _succeeded_anyway(call, interruption):
            raise
    if _is_left_behind():
        raise SystemExit
    return call.result()


class _Reader:
    """One descriptor for all the waits in an event loop, which holds it only while there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.wakeups = _native.Wakeups()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}

    def dispatch(self) -> None:
        for key in self.wakeups.take():
            for future in self.futures.get(key, ()):
                _resolve(future)

    async def woken(self, key: int, timeout: float) -> None:
        if not self.futures:
            self.loop.add_reader(self.wakeups.fileno(), self.dispatch)
        future = self.loop.create_future()
        self.futures.setdefault(key, set()).add(future)
        timer = self.loop.call_later(timeout, _resolve, future)
        try:
            await future
        finally:
            timer.cancel()
            self.futures[key].remove(future)
            if not self.futures[key]:
                del self.futures[key]
            if not self.futures:
                self.loop.remove_reader(self.wakeups.fileno())


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_readers: weakref.WeakValueDictionary[int, _Reader] = weakref.WeakValueDictionary()


async def finish_async(call: _native.Call[object], deadline: Deadline = _NEVER) -> None:
    """`finish`, for a task."""
    loop = asyncio.get_running_loop()
    reader = _readers.get(id(loop)) or _readers.setdefault(id(loop), _Reader(loop))
    while not call.poll(reader.wakeups):
        await reader.woken(id(call), deadline.time_left())


async def wait_async(call: _native.Call[T], deadline: Deadline = _NEVER) -> T:
    """`wait`, for a task. However often that is cancelled, a batch has stopped before it ends."""
    try:
        await finish_async(call, deadline)
    except BaseException as interruption:
        # A coroutine that is being closed cannot wait.
        if not call.cancel() or isinstance(interruption, GeneratorExit):
            raise
        await _finish_before_cancelling(call)
        if not _succeeded_anyway(call, interruption):
            raise
    if _is_left_behind():
        await asyncio.Event().wait()
    return call.result()


async def _finish_before_cancelling(call: _native.Call[object]) -> None:
    cancellation = None
    while not call.poll():
        try:
            await finish_async(call)
        except asyncio.CancelledError as another:
            cancellation = another
    if cancellation is not None:
        _succeeded_anyway(call, cancellation)
        raise cancellation


class StartedWait(Coroutine[Any, Any, None]):
    """`wait_async` for a batch that is already running.

    A plain coroutine that is cancelled before its first step runs none of its code, and so would abort nothing.
    """

    def __init__(self, call: _native.Call[None]) -> None:
        self._wait = wait_async(call)
        self._has_begun = False

    def send(self, value: Any) -> Any:
        self._has_begun = True
        return self._wait.send(value)

    def throw(self, *exception: Any) -> Any:
        if not self._has_begun:
            try:
                self.send(None)
            except (StopIteration, Error):
                raise exception[0] from None
        return self._wait.throw(*exception)

    def close(self) -> None:
        self._wait.close()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait.__await__()
