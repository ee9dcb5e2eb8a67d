"""Registered memory, and lending it to peers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import _native
from ._columns import size
from ._errors import InvalidError
from ._resource import Members, Resource, release_all

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class Descriptor:
    """Names a `Loan` to a peer, on any path. It pickles, and `bytes(descriptor)` gives what Rust programs read."""

    __slots__ = ("_data", "_nbytes")

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        """Decodes what `bytes(descriptor)` gave."""
        self._data = bytes(memoryview(data))
        self._nbytes = _native.descriptor_size(self._data)

    @property
    def nbytes(self) -> int:
        """The size of the lent range."""
        return self._nbytes

    def __bytes__(self) -> bytes:
        return self._data

    def __reduce__(self) -> tuple[type[Descriptor], tuple[bytes]]:
        return Descriptor, (self._data,)

    def __eq__(self, other: object) -> bool:
        return self._data == other._data if isinstance(other, Descriptor) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return f"<udapl.Descriptor of {self._nbytes} bytes>"


class Loan(Resource):
    """A range that the agent's peers can reach if they have its descriptor.

    It lasts until it, its memory or its agent is closed. Once that has returned, no peer reads or changes a byte
    through it, even one that was stopped half-way and resumes. Closing raises `BusyError` only while a peer on shm is
    frozen in the middle of a copy; call it again.
    """

    def __init__(self, native: _native.Loan, memory: Memory) -> None:
        self._native = native
        self._memory = memory

    @property
    def descriptor(self) -> Descriptor:
        """What a peer needs in order to use it."""
        return Descriptor(self._native.descriptor)

    def _release(self) -> None:
        self._native.revoke()
        self._memory._agents_loans.discard(self)

    def __repr__(self) -> str:
        return f"<udapl.Loan of {self.descriptor.nbytes} bytes>"


class Memory(Resource):
    """Bytes that any number of batches and loans can use at once. `Agent.register` makes it.

    Closing it aborts its running batches, closes its loans, and lets go of the registered object.
    """

    def __init__(self, native: _native.Memory, agents_loans: set[Loan]) -> None:
        self._native = native
        self._agents_loans = agents_loans
        self._loans: Members[Loan] = Members()
        self._transfers: Members[_native.Call[None]] = Members()
        self._is_closed = False

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self._native.nbytes

    @property
    def readonly(self) -> bool:
        """Whether it can only be a source."""
        return self._native.readonly

    def lend(
        self,
        offset: SupportsIndex = 0,
        length: SupportsIndex | None = None,
        *,
        readable: bool = True,
        writable: bool = False,
    ) -> Loan:
        """Lets peers read a range of bytes, write to it, or both. Their offsets count from its start."""
        self._check_open()
        if not (readable or writable):
            raise InvalidError("a loan is readable, writable or both")
        offset = size("offset", offset)
        length = max(self.nbytes - offset, 0) if length is None else size("length", length)
        loan = Loan(self._native.lend(offset, length, bool(readable), bool(writable)), self)
        self._agents_loans.add(loan)
        self._loans.add(loan)
        return loan

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidError("the memory is closed")

    def _stop(self) -> list[_native.Call[None]]:
        self._is_closed = True
        return [call for call in self._transfers.snapshot() if call.cancel()]

    def _release(self) -> None:
        release_all(self._loans.snapshot())
        self._native.close()

    def __repr__(self) -> str:
        return f"<udapl.{type(self).__name__} of {self.nbytes} bytes>"


class Allocation(Memory):
    """Memory that peers on shm can map. `Agent.allocate` makes it.

    Its buffers and arrays stay valid after it is closed.
    """

    @property
    def buffer(self) -> memoryview:
        """Its bytes, for `torch.frombuffer` and the like."""
        return memoryview(self._native.pages())

    def array(self, dtype: DTypeLike = "uint8", shape: int | Sequence[int] = -1) -> NDArray[Any]:
        """All its bytes as a NumPy array, with no copy."""
        import numpy

        return numpy.frombuffer(self.buffer, dtype).reshape(shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.array()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
