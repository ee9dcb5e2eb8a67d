"""The handles of CUDA streams and events, and the layouts of CUDA arrays, whichever library has made them."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import re
import sys
from typing import Any, SupportsIndex

from ._errors import InvalidError


def _handle(given: Any, what: str, attribute: str) -> int:
    """PyTorch has `attribute`, and CuPy `ptr`."""
    handle = getattr(given, attribute, getattr(given, "ptr", given))
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if isinstance(handle, bool) or not isinstance(handle, SupportsIndex):
        raise TypeError(f"{what} must be a CUDA {what} of PyTorch or CuPy, or its handle, not '{type(given).__name__}'")
    if not 0 <= operator.index(handle) < 1 << 64:
        raise InvalidError(f"{handle} is not the handle of a CUDA {what}")
    return operator.index(handle)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    return _handle(stream, "stream", "cuda_stream")


def event_handle(event: Any) -> int:
    return _handle(event, "event", "cuda_event")


def _is_torchs(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ())) and getattr(data, "is_cuda", False)


def _is_cupys(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ()))


def stream_source(data: Any, exporter: object) -> tuple[str, int] | None:
    """The stream that an array's batches wait for by default: a library's current one on a GPU, or a fixed handle."""
    if _is_torchs(data):
        return "torch", data.device.index
    if _is_cupys(data):
        return "cupy", data.device.id
    stream = data.__cuda_array_interface__.get("stream") if isinstance(exporter, tuple) else None
    return None if stream is None else ("handle", stream_handle(stream))


def stream_from(source: tuple[str, int]) -> int:
    kind, number = source
    if kind == "handle":
        return number
    cuda = sys.modules[kind].cuda
    return stream_handle(cuda.current_stream(number) if kind == "torch" else cuda.get_current_stream(number))


def current_device(tensor: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports a tensor only while its GPU is the current one."""
    torch: Any = sys.modules.get("torch")
    return torch.cuda.device(tensor.device) if _is_torchs(tensor) else contextlib.nullcontext()


def describe(array: Any) -> tuple[int, list[int], list[int], int, bool, object]:
    """What the native module takes for an object with `__cuda_array_interface__`."""
    kind = type(array).__name__
    try:
        interface = array.__cuda_array_interface__
        (address, is_read_only), shape = interface["data"], list(interface["shape"])
        element = re.fullmatch(r"[<>|=]?[biufcmMSV](\d+)(\[.*\])?", interface["typestr"])
        if element is None or interface.get("mask") is not None:
            raise ValueError(f"its elements are masked, or of the type {interface['typestr']!r}")
        strides = list(interface.get("strides") or ())
        if strides and len(strides) != len(shape):
            raise ValueError(f"it has the strides {strides} for the shape {shape}")
        if not address and 0 not in shape:
            raise ValueError("its pointer is null")
    except (KeyError, TypeError, ValueError, RuntimeError) as refusal:
        raise InvalidError(f"the {kind} does not give its memory: {refusal!r}") from refusal
    return address or 0, shape, strides, int(element[1]), not is_read_only, array
