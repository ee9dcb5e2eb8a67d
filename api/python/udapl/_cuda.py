"""The handles of CUDA streams and events, and the layouts of CUDA arrays, whichever library has made them."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from ._errors import InvalidError


def _handle(given: Any, what: str, attribute: str) -> int:
    """PyTorch has `attribute`, and CuPy `ptr`."""
    handle = getattr(given, attribute, getattr(given, "ptr", given))
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise TypeError(f"{what} must be a CUDA {what} of PyTorch or CuPy, or its handle, not '{type(given).__name__}'")
    return handle


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    return _handle(stream, "stream", "cuda_stream")


def event_handle(event: Any) -> int:
    return _handle(event, "event", "cuda_event")


def current_stream(torch_index: int) -> int:
    return stream_handle(sys.modules["torch"].cuda.current_stream(torch_index))


def current_device(tensor: Any) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports a tensor only while its GPU is the current one."""
    torch: Any = sys.modules.get("torch")
    is_torchs = isinstance(tensor, getattr(torch, "Tensor", ())) and getattr(tensor, "is_cuda", False)
    return torch.cuda.device(tensor.device) if is_torchs else contextlib.nullcontext()


def describe(array: Any) -> tuple[int, list[int], list[int], int, bool, object]:
    """What the native module takes for an object with `__cuda_array_interface__`."""
    kind = type(array).__name__
    try:
        interface = array.__cuda_array_interface__
        (address, is_read_only), shape = interface["data"], list(interface["shape"])
        element = re.fullmatch(r"[<>|=]?[biufcmMSV](\d+)(\[.*\])?", interface["typestr"])
        if element is None or interface.get("mask") is not None:
            raise ValueError(f"its elements are masked, or of the type {interface['typestr']!r}")
    except (KeyError, TypeError, ValueError, RuntimeError) as refusal:
        raise InvalidError(f"the {kind} does not give its memory: {refusal!r}") from refusal
    return address, shape, list(interface.get("strides") or ()), int(element[1]), not is_read_only, array
