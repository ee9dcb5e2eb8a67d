"""A batch's offsets and lengths, as the native module takes them. An array costs no Python loop."""

from __future__ import annotations

import array
import itertools
import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple, SupportsIndex

from ._errors import InvalidError
from ._native import MAX_SPANS, size

Integers = SupportsIndex | Iterable[SupportsIndex]

_OWN_BYTE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


class Column(NamedTuple):
    data: bytes
    width: int
    is_signed: bool
    rows: int


def _view(name: str, values: Any) -> memoryview:
    if hasattr(values, "__array__"):
        return memoryview(values.__array__())
    if isinstance(values, memoryview | array.array):
        return memoryview(values)
    if isinstance(values, Set | Mapping | bytes | bytearray):
        raise TypeError(f"{name} must be an integer, or a list or an array of them, not '{type(values).__name__}'")
    try:
        return memoryview(array.array("q", itertools.islice(values, MAX_SPANS + 1)))
    except OverflowError:
        raise InvalidError(f"{name} has a number that is too large") from None
    except TypeError as error:
        raise TypeError(f"{name} must be an integer, or a list or an array of them: {error}") from None


def column(name: str, values: Any) -> Column | int | None:
    """One integer stands for every span."""
    if values is None or type(values) is int:
        return values
    if hasattr(values, "__index__") and getattr(values, "ndim", 0) == 0:
        return size(name, values)
    with _view(name, values) as view:
        if view.ndim != 1:
            raise InvalidError(f"{name} has {view.ndim} dimensions, not 1")
        if len(view) > MAX_SPANS:
            raise InvalidError(f"a batch has at most {MAX_SPANS} spans")
        code = view.format.lstrip(_OWN_BYTE_ORDER)
        if len(view) > 0 and code.lower() not in ("b", "h", "i", "l", "q", "n"):
            kind = getattr(values, "dtype", view.format)
            raise TypeError(f"{name} must hold integers in this host's byte order, not {kind}")
        return Column(view.tobytes(), view.itemsize, code.islower(), len(view))
