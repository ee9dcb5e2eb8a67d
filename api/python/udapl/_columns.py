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
    name: str
    data: bytes
    width: int
    is_signed: bool
    unit: int
    rows: int | None
    """None for one integer, which stands for every span."""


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


def column(name: str, values: Any, unit: int) -> Column:
    if hasattr(values, "__index__") and getattr(values, "ndim", 0) == 0:
        return Column(name, size(name, values).to_bytes(8, sys.byteorder), 8, False, unit, None)
    with _view(name, values) as view:
        if view.ndim != 1:
            raise InvalidError(f"{name} has {view.ndim} dimensions, not 1")
        if len(view) > MAX_SPANS:
            raise InvalidError(f"a batch has at most {MAX_SPANS} spans")
        code = view.format.lstrip(_OWN_BYTE_ORDER)
        if len(view) > 0 and code.lower() not in ("b", "h", "i", "l", "q", "n"):
            kind = getattr(values, "dtype", view.format)
            raise TypeError(f"{name} must hold integers in this host's byte order, not {kind}")
        return Column(name, view.tobytes(), view.itemsize, code.islower(), unit, len(view))


def span_count(columns: list[Column]) -> int:
    lists = {column.name: column.rows for column in columns if column.rows is not None}
    if len(set(lists.values())) > 1:
        raise InvalidError("the lists differ in length: " + ", ".join(f"{name} has {n}" for name, n in lists.items()))
    return next(iter(lists.values()), 1)
