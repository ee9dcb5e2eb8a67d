"""Many tensors at once: their memories, their loans and the descriptors of those."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar

from . import _native
from ._errors import Error, InvalidError
from ._native import Descriptor, Loan, Memory, Peer

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")
_R = TypeVar("_R", bound=_native.Resource)
Key = str | int
"""A name in a dictionary, or a place in a list."""

_MAGIC = b"uDS\x01"


class _Members(Generic[_T]):
    """It is used as a dictionary is. Those of a list have their places for keys."""

    _members: dict[Key, _T]

    def __getitem__(self, key: Key) -> _T:
        return self._members[key]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._members)

    def get(self, key: Key, default: _T | None = None) -> _T | None:
        """The member of that key, if there is one."""
        return self._members.get(key, default)

    def keys(self) -> Iterable[Key]:
        """The names, or the places."""
        return self._members.keys()

    def values(self) -> Iterable[_T]:
        """The members."""
        return self._members.values()

    def items(self) -> Iterable[tuple[Key, _T]]:
        """Each member with its key."""
        return self._members.items()

    def __repr__(self) -> str:
        return f"<udapl.{type(self).__name__} of {len(self)}>"


def _keyed(given: Iterable[Any] | Mapping[Any, Any]) -> dict[Key, Any]:
    members = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
    for key in members:
        if type(key) not in (str, int):
            raise TypeError(f"a key is a string or an integer, not '{type(key).__name__}'")
    return members


class _Closable(_Members[_R], _native.Group):
    def __new__(cls, members: Iterable[_R] | Mapping[Any, _R]) -> Self:
        keyed = _keyed(members)
        self = _native.Group.__new__(cls, list(keyed.values()))
        self._members = keyed
        return self

    @classmethod
    def _of(cls, given: Iterable[Any] | Mapping[Any, Any], make: Callable[[Any], _R]) -> Self:
        """Makes a member of each, or none at all."""
        made: dict[Key, _R] = {}
        try:
            for key, each in _keyed(given).items():
                try:
                    made[key] = make(each)
                except (Error, TypeError) as error:
                    _native.add_note(error, f"It is the member {key!r}.")
                    raise
        except BaseException:
            cls(made).close()
            raise
        return cls(made)


class MemorySet(_Closable[Memory]):
    """The `Memory` of each of many tensors, by name or by place. `Agent.register` makes it of a dictionary or a list.

    `MemorySet(memories)` makes it of memories that exist, such as allocations. Closing it closes them all.
    """

    @property
    def nbytes(self) -> int:
        """The size of them all."""
        return sum(memory.nbytes for memory in self.values())

    def lend(self, *, readable: bool = True, writable: bool = False) -> LoanSet:
        """Lends all of each."""
        return LoanSet._of(self._members, lambda memory: memory.lend(readable=readable, writable=writable))

    def pin(self) -> None:
        """As `Memory.pin`, for each."""
        for memory in self.values():
            memory.pin()


class LoanSet(_Closable[Loan]):
    """The `Loan` of each of many tensors, by name or by place. Closing it takes them all back."""

    @property
    def descriptor(self) -> DescriptorSet:
        """What a peer needs in order to use them."""
        return DescriptorSet({key: loan.descriptor for key, loan in self.items()})

    def lend(
        self,
        peer: Peer,
        offsets: SupportsIndex | Iterable[SupportsIndex],
        length: SupportsIndex | None = None,
        *,
        page_size: SupportsIndex | None = None,
        readable: bool = True,
        writable: bool = False,
    ) -> LoanSet:
        """As `Loan.lend`, for the same ranges of each."""
        each = list(offsets) if isinstance(offsets, Iterator) else offsets
        return LoanSet._of(
            self._members,
            lambda loan: loan.lend(peer, each, length, page_size=page_size, readable=readable, writable=writable),
        )

    def pin(self) -> None:
        """As `Loan.pin`, for each."""
        for loan in self.values():
            loan.pin()


class DescriptorSet(_Members[Descriptor]):
    """The `Descriptor` of each loan of a `LoanSet`, by name or by place. It pickles, and `bytes(…)` encodes it."""

    def __init__(self, data: bytes | bytearray | memoryview | Iterable[Descriptor] | Mapping[Any, Descriptor]) -> None:
        """Decodes what `bytes(descriptors)` gave, or takes descriptors that exist."""
        self._members = _decode(bytes(data)) if isinstance(data, bytes | bytearray | memoryview) else _keyed(data)
        for member in self.values():
            if not isinstance(member, Descriptor):
                raise TypeError(f"a member must be a udapl.Descriptor, not '{type(member).__name__}'")

    @property
    def nbytes(self) -> int:
        """The size of all the lent ranges."""
        return sum(descriptor.nbytes for descriptor in self.values())

    def __bytes__(self) -> bytes:
        """`uDS`, a version byte, the keys as a line of JSON, and then each descriptor."""
        return b"".join([_MAGIC, json.dumps(list(self)).encode(), b"\n", *map(bytes, self.values())])

    def __reduce__(self) -> tuple[type[DescriptorSet], tuple[bytes]]:
        return DescriptorSet, (bytes(self),)

    def __eq__(self, other: object) -> bool:
        return self._members == other._members if isinstance(other, DescriptorSet) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))


def _decode(data: bytes) -> dict[Key, Descriptor]:
    if not data.startswith(_MAGIC):
        raise InvalidError("that is no set of descriptors: it does not begin with `uDS` and version 1")
    line, _, rest = data[len(_MAGIC) :].partition(b"\n")
    try:
        keys = json.loads(line)
    except (ValueError, RecursionError):
        keys = None
    if not isinstance(keys, list) or not all(type(key) in (str, int) for key in keys):
        raise InvalidError("that is no set of descriptors: its keys are damaged")
    size = _native.DESCRIPTOR_SIZE
    if len(rest) != size * len(keys):
        raise InvalidError(f"that is no set of descriptors: {len(keys)} keys have {len(rest)} bytes behind them")
    return {key: Descriptor(rest[size * place : size * (place + 1)]) for place, key in enumerate(keys)}


def pair_up(memory: object, descriptor: object) -> list[tuple[Memory, Descriptor]]:
    """Each memory of a set with its loan. The peer's set may have more."""
    if not isinstance(memory, Memory | MemorySet):
        raise TypeError(f"memory must come from Agent.register or Agent.allocate, not be '{type(memory).__name__}'")
    if not isinstance(memory, MemorySet) or not isinstance(descriptor, DescriptorSet):
        wanted = "DescriptorSet" if isinstance(memory, MemorySet) else "Descriptor"
        raise TypeError(f"descriptor must be a udapl.{wanted}, not '{type(descriptor).__name__}'")
    try:
        return [(each, descriptor[key]) for key, each in memory.items()]
    except KeyError as missing:
        raise InvalidError(f"the peer's set has no loan for {missing}") from None
