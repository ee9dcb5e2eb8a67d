"""From the forms in which programs give ranges to lists of descriptors."""

from __future__ import annotations

import sys
from typing import Any

from ._lists import _List, is_array, nixl_mem_t, nixlRemoteDList
from .logging import get_logger

MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}
_logger = get_logger("api")


def _refuse(kind: type[_List], why: str) -> None:
    _logger.error("cannot make a %s: %s", kind.__name__, why)


def convert(kind: type[_List], descs: Any, mem_type: str | None) -> Any:
    """As NIXL does, it logs the reason and gives None for what has no such list."""
    if isinstance(descs, _List):
        return descs if isinstance(descs, kind) else _refuse(kind, f"a {type(descs).__name__} is for other calls")
    if is_array(descs):
        is_fit = descs.ndim == 2 and descs.shape[1] == 3 and kind is not nixlRemoteDList
    elif not isinstance(descs, list | tuple):
        return _of_tensors(kind, [descs])
    elif isinstance(descs[0], tuple):
        is_fit = len(descs[0]) == 3 + kind._has_labels
        descs = descs if type(descs) is list else list(descs)
    else:
        return _of_tensors(kind, descs)
    if mem_type is None:
        return _refuse(kind, "only tensors need no mem_type")
    return kind(MEMORY_TYPES[mem_type], descs) if is_fit else _refuse(kind, "its rows have another length")


def _of_tensors(kind: type[_List], tensors: Any) -> Any:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    if kind is nixlRemoteDList or not all(isinstance(tensor, tensor_class) for tensor in tensors):
        return _refuse(kind, "give tuples, an array or tensors")
    if not all(tensor.is_contiguous() and tensor.device == tensors[0].device for tensor in tensors):
        return _refuse(kind, "tensors must be contiguous, and on one device")
    device, label = tensors[0].get_device(), ("",) * kind._has_labels
    rows = [(tensor.data_ptr(), tensor.numel() * tensor.element_size(), max(device, 0), *label) for tensor in tensors]
    return kind(nixl_mem_t.DRAM_SEG if device < 0 else nixl_mem_t.VRAM_SEG, rows)
