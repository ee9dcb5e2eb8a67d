"""Lists of ranges."""

from __future__ import annotations

from typing import Self, SupportsIndex

from . import _native
from ._columns import Integers, column, span_count
from ._descriptor import Descriptor
from ._errors import InvalidError
from ._native import Memory, size


class Batch(_native.Batch):
    """Reads or writes that have been checked once, and that `Peer.run` can run any number of times.

    `local` has offsets in this side's memory, `remote` offsets in the peer's loan, and `length` the lengths. Each is an
    array, a list, or one integer for all the spans, of which there can be 1,048,576. They count bytes, or pages if
    `page_size` is given. `length` defaults to one page, or without `page_size` to the whole loan.

    Spans move in any order. One that lies outside either memory raises `InvalidError`, as do targets that overlap.
    """

    def __new__(cls) -> Self:
        raise TypeError("Batch.read and Batch.write make batches")

    @classmethod
    def read(
        cls,
        memory: Memory,
        descriptor: Descriptor,
        local: Integers = 0,
        remote: Integers = 0,
        length: Integers | None = None,
        *,
        page_size: SupportsIndex | None = None,
    ) -> Self:
        """Fills spans of `memory` from a peer's loan."""
        return cls._new(False, memory, descriptor, (local, remote, length), page_size)

    @classmethod
    def write(
        cls,
        memory: Memory,
        descriptor: Descriptor,
        local: Integers = 0,
        remote: Integers = 0,
        length: Integers | None = None,
        *,
        page_size: SupportsIndex | None = None,
    ) -> Self:
        """Copies spans of `memory` to a peer's loan."""
        return cls._new(True, memory, descriptor, (local, remote, length), page_size)

    @classmethod
    def _new(
        cls,
        is_write: bool,
        memory: Memory,
        descriptor: Descriptor,
        spans: tuple[Integers, Integers, Integers | None],
        page_size: SupportsIndex | None,
    ) -> Self:
        if not isinstance(memory, Memory):
            raise TypeError(f"memory must come from Agent.register or Agent.allocate, not be '{type(memory).__name__}'")
        if not isinstance(descriptor, Descriptor):
            raise TypeError(f"descriptor must be a udapl.Descriptor, not '{type(descriptor).__name__}'")
        unit = 1 if page_size is None else size("page_size", page_size)
        if unit == 0:
            raise InvalidError("page_size is 0")
        local, remote, length = spans
        if length is None:
            length = descriptor.nbytes if page_size is None else 1
        columns = [column("local", local, unit), column("remote", remote, unit), column("length", length, unit)]
        return _native.Batch.__new__(cls, is_write, memory, bytes(descriptor), columns, span_count(columns))
