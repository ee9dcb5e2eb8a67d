"""Finds the bytes of an object, or says why they cannot be registered."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from . import _cuda, _native, _pinning
from ._errors import InvalidError

# DLPack's numbers for the CPU's memory, and that which CUDA or ROCm has pinned there.
_HOST_DEVICES = (1, 3, 11)
# Those for a CUDA GPU's, and that which CUDA manages.
_CUDA_DEVICES = (2, 13)
_DEVICE_NAMES = {4: "an OpenCL device", 8: "a Metal GPU", 10: "a ROCm GPU"}


def register(agent: _native.Agent, data: Any) -> _native.Memory:
    kind = type(data).__name__
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError) as refusal:
        if hasattr(data, "__dlpack__"):
            return _pinning.register(agent, _capsule(data), data)
        if hasattr(data, "__cuda_array_interface__"):
            return _pinning.register(agent, _cuda.describe(data), data)
        if isinstance(refusal, TypeError):
            raise TypeError(f"'{kind}' has neither the buffer protocol nor DLPack") from None
        raise InvalidError(f"the {kind} does not give its memory: {refusal}") from None
    with view:
        # The names of a structure's fields stand between colons.
        if "O" in re.sub(":[^:]*:", "", view.format):
            raise InvalidError(f"the {kind} holds Python objects, whose addresses mean nothing to a peer")
        return _pinning.register(agent, view, data)


def view_of(address: int, nbytes: int, keeper: object) -> memoryview:
    """Bytes that stay valid while `keeper` lives. A native class cannot export them in 3.10's stable ABI."""
    if not nbytes:
        return memoryview(bytearray())
    pages = (ctypes.c_ubyte * nbytes).from_address(address)
    vars(pages)["keeper"] = keeper
    return memoryview(pages).cast("B")


def _capsule(tensor: Any) -> object:
    kind = type(tensor).__name__
    # PyTorch does not export a parameter, but does export a tensor that shares its storage.
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    try:
        device = int(tensor.__dlpack_device__()[0])
        if device in _HOST_DEVICES + _CUDA_DEVICES:
            with _cuda.current_device(tensor):
                try:
                    return tensor.__dlpack__(max_version=(1, 0), copy=False)
                except TypeError:
                    # Producers from before DLPack 1 take neither argument.
                    return tensor.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as refusal:
        hint = "; if its element type is the cause, register a view of it as uint8"
        raise InvalidError(f"the {kind} does not give its memory: {refusal}{hint}") from refusal
    place = _DEVICE_NAMES.get(device, f"a device of DLPack type {device}")
    raise InvalidError(f"the {kind} is on {place}; only the CPU's memory and a CUDA GPU's can be registered")
