"""Lists of ranges."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import _native
from ._columns import Integers, column
from ._native import Descriptor, Memory
from ._sets import DescriptorSet, MemorySet, pair_up

if TYPE_CHECKING:
    from typing_extensions import Self

_COLUMNS = ("local", "remote", "length", "count", "local_stride", "remote_stride")


class Batch(_native.Batch):
    """Reads or writes that have been checked once, and that `Peer.run` can run any number of times.

    `local` has offsets in this side's memory, `remote` offsets in the peer's loan, and `length` the lengths. Each is an
    array, a list, or one integer for all the spans, of which there can be 1,048,576. They count bytes, or pages if
    `page_size` is given. `length` defaults to one page, or without `page_size` to the whole loan.

    With `count`, each span is repeated so many times, `local_stride` and `remote_stride` apart. Those default to its
    length. It still counts as one span, and is never made into a list.

    With a `MemorySet` and a `DescriptorSet`, each memory has the same spans, in the loan of the same name or place.

    Spans move in any order. One that lies outside either memory raises `InvalidError`, as do targets that overlap.
    """

    def __new__(cls) -> Self:
        raise TypeError("Batch.read and Batch.write make batches")

    @classmethod
    def read(
        cls,
        memory: Memory | MemorySet,
        descriptor: Descriptor | DescriptorSet,
        local: Integers = 0,
        remote: Integers = 0,
        length: Integers | None = None,
        *,
        page_size: SupportsIndex | None = None,
        count: Integers | None = None,
        local_stride: Integers | None = None,
        remote_stride: Integers | None = None,
    ) -> Self:
        """Fills spans of `memory` from a peer's loan."""
        columns = (local, remote, length, count, local_stride, remote_stride)
        return cls._new(False, memory, descriptor, columns, page_size)

    @classmethod
    def write(
        cls,
        memory: Memory | MemorySet,
        descriptor: Descriptor | DescriptorSet,
        local: Integers = 0,
        remote: Integers = 0,
        length: Integers | None = None,
        *,
        page_size: SupportsIndex | None = None,
        count: Integers | None = None,
        local_stride: Integers | None = None,
        remote_stride: Integers | None = None,
    ) -> Self:
        """Copies spans of `memory` to a peer's loan."""
        columns = (local, remote, length, count, local_stride, remote_stride)
        return cls._new(True, memory, descriptor, columns, page_size)

    @classmethod
    def join(cls, batches: Iterable[Batch]) -> Self:
        """Makes one batch of several for the same peer, which all read or all write."""
        return _native.Batch.__new__(cls, list(batches))

    @classmethod
    def _new(
        cls,
        is_write: bool,
        memory: object,
        descriptor: object,
        columns: tuple[Any, ...],
        page_size: SupportsIndex | None,
    ) -> Self:
        if isinstance(memory, Memory) and isinstance(descriptor, Descriptor):
            pairs = [(memory, descriptor)]
        else:
            pairs = pair_up(memory, descriptor)
        return _native.Batch.__new__(cls, (is_write, pairs, tuple(map(column, _COLUMNS, columns)), page_size))
