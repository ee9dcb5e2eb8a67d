"""Lists of descriptors. Each keeps a table of 64-bit words, which the native module reads with no Python loop."""

from __future__ import annotations

import operator
import sys
from array import array
from enum import IntEnum
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

from ._errors import nixlNotFoundError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import TypeIs

Row = tuple[Any, ...]


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


def is_array(value: object) -> TypeIs[NDArray[Any]]:
    """Imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def table_of_array(descs: NDArray[Any], columns: int) -> bytes:
    dtype = descs.dtype
    if (
        descs.ndim != 2
        or descs.shape[1] != columns
        or dtype.kind not in "iu"
        or dtype.itemsize != 8
        or not dtype.isnative
    ):
        raise ValueError(f"descriptors are an Nx{columns} array of uint64 or int64, not {descs.shape} of {dtype}")
    return descs.tobytes()


def indices(given: Any) -> Any:
    """A list of those that the native module does not read by itself."""
    if not is_array(given):
        return list(given)
    if given.ndim != 1:
        raise ValueError(f"indices have one dimension, not {given.ndim}")
    return given.astype("int64").tolist()


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))


class _List:
    """A row is an address, a length and a device, and in some lists a label."""

    __slots__ = ("_labels", "_type", "_words")
    _has_labels: ClassVar[bool] = False

    def __init__(self, type: nixl_mem_t, descs: Any = None, init_size: int = 0) -> None:
        if not isinstance(type, nixl_mem_t):
            raise TypeError(f"a list's type is a nixl_mem_t, not {type!r}")
        self._type = type
        self._labels: list[Any] = []
        if isinstance(descs, list):
            self._words = array("Q")
            self._extend(descs)
            return
        if is_array(descs):
            self._words = array("Q", table_of_array(descs, 3))
        else:
            self._words = array("Q", bytes(24 * operator.index(init_size if descs is None else descs)))
        if self._has_labels:
            self._labels = [self._label(b"")] * self.descCount()

    @staticmethod
    def _label(given: Any) -> Any:
        return _as_bytes(given)

    def _extend(self, rows: list[Row]) -> None:
        width = 4 if self._has_labels else 3
        for row in rows:
            if len(row) != width:
                raise ValueError(f"each descriptor is a tuple of {width}, not {row!r}")
        if self._has_labels:
            labels = [self._label(row[3]) for row in rows]
            self._words += array("Q", [word for row in rows for word in row[:3]])
            self._labels += labels
        else:
            self._words += array("Q", [*chain.from_iterable(rows)])

    def _place(self, index: int) -> slice:
        if not 0 <= operator.index(index) < self.descCount():
            raise IndexError(f"the list has {self.descCount()} descriptors, and none at {index}")
        return slice(3 * index, 3 * index + 3)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._words) // 3

    def isEmpty(self) -> bool:
        return not self._words

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return (self._type, self._words, self._labels) == (other._type, other._words, other._labels)

    def __getitem__(self, index: int) -> Row:
        return (*self._words[self._place(index)], *self._labels[index : index + 1])

    def __setitem__(self, index: int, desc: Row) -> None:
        one = type(self)(self._type, [desc])
        self._words[self._place(index)] = one._words
        self._labels[index : index + 1] = one._labels

    def addDesc(self, desc: Row) -> None:
        self._extend([desc])

    append = addDesc

    def index(self, desc: Row) -> int:
        """The place of the first with that address, length and device."""
        wanted = array("Q", desc[:3])
        for index in range(self.descCount()):
            if self._words[3 * index : 3 * index + 3] == wanted:
                return index
        raise nixlNotFoundError.because(f"the list has no descriptor {desc!r}")

    def remDesc(self, index: int) -> None:
        del self._words[self._place(index)]
        del self._labels[index : index + 1]

    def clear(self) -> None:
        del self._words[:]
        self._labels.clear()

    def print(self) -> None:
        print(f"DescList of mem type {self._type:d}", *map(self.__getitem__, range(self.descCount())), sep="\n    ")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} descriptors in {self._type.name}>"

    def __getstate__(self) -> tuple[int, array[int], list[Any]]:
        return int(self._type), self._words[:], self._labels[:]

    def __setstate__(self, state: tuple[int, array[int], list[Any]]) -> None:
        number, self._words, self._labels = state
        self._type = nixl_mem_t(number)


class nixlXferDList(_List):
    """Ranges to transfer, each `(address, length, device)`."""

    __slots__ = ()


class nixlRegDList(_List):
    """Ranges to register, each `(address, length, device, information)`."""

    __slots__ = ()
    _has_labels = True

    def trim(self) -> nixlXferDList:
        """The same ranges, to transfer."""
        trimmed = nixlXferDList(self._type)
        trimmed._words = self._words[:]
        return trimmed


class nixlRemoteDList(_List):
    """Ranges of several agents, each `(address, length, device, agent's name)`."""

    __slots__ = ()
    _has_labels = True

    @staticmethod
    def _label(given: Any) -> Any:
        return _as_bytes(given).decode()


def with_type(table: bytes, kind: nixl_mem_t) -> bytes:
    """A table that is not empty ends with a byte that says whether its ranges are a GPU's."""
    if table and kind > nixl_mem_t.VRAM_SEG:
        raise nixlNotFoundError.because(f"udapl moves only DRAM_SEG and VRAM_SEG, and the list is of {kind.name}")
    return table and table + (b"\1" if kind else b"\0")


def table_of_list(descs: object, kind: type[_List]) -> bytes:
    if not isinstance(descs, kind):
        raise TypeError(f"a {kind.__name__} is needed, not '{type(descs).__name__}'")
    return with_type(descs._words.tobytes(), descs._type)
