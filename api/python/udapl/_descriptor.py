"""The name of a loan."""

from __future__ import annotations

from . import _native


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
