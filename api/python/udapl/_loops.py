"""Puts the tasks that wait for native calls to sleep, and wakes them. It never has an outcome in its hands."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import os
import weakref

from . import _native

_keys = itertools.count()
# The futures of all the loops that share one descriptor, since the process had none to spare for them.
_shared: dict[int, asyncio.Future[None]] = {}


class _Reader:
    """One descriptor for all the waits in an event loop, which keeps this alive until it closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.wakeups = _native.Wakeups()
        self.futures = _shared if self.wakeups.is_shared else {}
        # The loop would otherwise keep the first task's context variables.
        contextvars.Context().run(loop.add_reader, self.wakeups.fileno(), self.dispatch)

    def dispatch(self) -> None:
        keys = self.wakeups.keys()
        for future in filter(None, map(self.futures.get, keys)):
            if future.get_loop() is self.loop:
                _resolve(future)
            else:
                # That loop may have closed.
                with contextlib.suppress(RuntimeError):
                    future.get_loop().call_soon_threadsafe(_resolve, future)
        self.wakeups.remove(keys)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_readers: weakref.WeakValueDictionary[int, _Reader] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_readers.clear)


def sleep(sleeper: _native.Sleeper, timeout: float | None) -> asyncio.Future[None]:
    """The future for a native coroutine to yield. It is done once the sleeper is woken, or the time is up."""
    loop = asyncio.get_running_loop()
    reader = _readers.get(id(loop)) or _readers.setdefault(id(loop), _Reader(loop))
    future, key, futures = loop.create_future(), next(_keys), reader.futures
    timer = None if timeout is None else loop.call_later(timeout, _resolve, future)

    def forget(_: object) -> None:
        del futures[key]
        if timer is not None:
            timer.cancel()

    futures[key] = future
    future.add_done_callback(forget)
    sleeper.wake_through(reader.wakeups, key)
    # Its `__await__` does that and yields it.
    future._asyncio_future_blocking = True
    return future
