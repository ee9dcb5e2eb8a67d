"""What all the objects that can be closed have in common."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Generic, NoReturn, Self, TypeVar

from . import _native
from ._waiting import finish, finish_async

T = TypeVar("T")


class Members(Generic[T]):
    """A weak set that can be listed while other threads add to it, as `WeakSet` cannot."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def clear(self) -> None:
        self._members = weakref.WeakValueDictionary()

    def snapshot(self) -> list[T]:
        return [member for reference in self._members.valuerefs() if (member := reference()) is not None]


class Resource:
    """It closes at the end of a `with` or an `async with`."""

    def _stop(self) -> list[_native.Call[None]]:
        """Begins to close, and gives the calls that must finish before `_release`."""
        return []

    def _release(self) -> None:
        """Does the rest."""

    def close(self) -> None:
        """Closes it, as its class describes. A second call does nothing."""
        for call in self._stop():
            finish(call)
        self._release()

    async def close_async(self) -> None:
        """The asyncio form of `close`."""
        for call in self._stop():
            await finish_async(call)
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a udapl.{type(self).__name__} belongs to one process; send a Descriptor or a listener's address instead"
        )


def release_all(resources: Sequence[Resource]) -> None:
    """Goes on past one that is busy, and then raises its error."""
    first: BufferError | None = None
    for resource in resources:
        try:
            resource._release()
        except BufferError as busy:
            first = first or busy
    if first is not None:
        raise first
