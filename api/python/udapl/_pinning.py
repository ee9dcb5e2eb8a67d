"""Keeps NumPy, ctypes and PyTorch from freeing the pages of a registered object, which holding its export does not."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from . import _cuda, _native
from ._errors import InvalidError

_logger = logging.getLogger("udapl")
# The methods of a storage by which `share_memory_` and `multiprocessing` move it, and free its old pages.
_BY_DESCRIPTOR, _BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"
# The base of every ctypes object, which has no public name.
_CData: Any = ctypes.Array.__base__
_ctypes_guards: weakref.WeakValueDictionary[int, _CtypesGuard] = weakref.WeakValueDictionary()


def register(agent: _native.Agent, exporter: object, data: object) -> _native.Memory:
    """Registers the memoryview, the capsule or the description that `data` has given."""
    owners = list(_owners(data))
    if type(owners[-1]).__name__ == "PyCapsule" and '"numpy_dltensor' in repr(owners[-1]):
        raise InvalidError(
            "the array is from numpy.from_dlpack, which hides the owner of its pages; register what it was made from"
        )
    if _is(data, "torch", "Tensor") and owners[0].is_neg():
        raise InvalidError("the tensor has the negative bit, so its bytes are not its values; call resolve_neg() first")
    # NumPy never resizes an array that has a weak reference, even with `refcheck=False`.
    arrays = [weakref.ref(owner) for owner in owners if _is(owner, "numpy", "ndarray")]
    # `set_` takes a tensor's storage away from it.
    storages = [owner.untyped_storage() for owner in owners if _is(owner, "torch", "Tensor")]
    structures = [_CtypesGuard.of(owner) for owner in owners if isinstance(owner, _CData)]
    memory = agent._register(exporter, (arrays, storages, structures), _cuda.stream_source(data, exporter))
    for storage in storages:
        _note_memory(storage, memory)
        if not getattr(data, "is_cuda", False):
            _forbid_resizing(storage)
            _close_before_sharing(storage)
        else:
            storage.resize_ = functools.partial(_resize_on_gpu, weakref.ref(storage))
    return memory


def _is(value: object, module: str, name: str) -> bool:
    """Imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _owners(data: Any) -> Iterator[Any]:
    """The object, the one that it is a view of, and so on."""
    while data is not None:
        yield data
        if isinstance(data, _CData):
            data = _viewed_by(data)
        else:
            data = data.obj if isinstance(data, memoryview) else data.base if _is(data, "numpy", "ndarray") else None


def _viewed_by(structure: Any) -> Any:
    """The ctypes object that it is part of, or else the buffer that `from_buffer` was given."""
    if structure._b_base_ is not None:
        return structure._b_base_
    kept = structure._objects.values() if isinstance(structure._objects, dict) else [structure._objects]
    return next((view for view in kept if isinstance(view, memoryview)), None)


class _CtypesFields(ctypes.Structure):
    """What follows the header of a ctypes object in CPython."""

    _fields_ = (("b_ptr", ctypes.c_void_p), ("b_needsfree", ctypes.c_int))


class _CtypesGuard:
    """`ctypes.resize` takes no notice of exports, but refuses an object that does not own its memory. So while this
    lives, its object says that it does not."""

    @classmethod
    def of(cls, structure: Any) -> _CtypesGuard:
        guard = _ctypes_guards.setdefault(id(structure), cls())
        fields = _CtypesFields.from_address(id(structure) + object.__basicsize__)
        if structure._b_needsfree_:
            if (fields.b_ptr, fields.b_needsfree) != (ctypes.addressof(structure), 1):
                raise InvalidError("this Python cannot keep a ctypes object in place; make it with from_buffer")
            # The callback keeps the object alive until it owns its memory again.
            weakref.finalize(guard, lambda _kept: setattr(fields, "b_needsfree", 1), structure)
            fields.b_needsfree = 0
        return guard


def _forbid_resizing(storage: Any) -> None:
    """PyTorch does that for good to a storage that NumPy has seen, and has no other way to ask for it."""
    if storage.resizable():
        torch = sys.modules["torch"]
        try:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        except RuntimeError as refusal:
            raise InvalidError(f"PyTorch needs NumPy to keep a registered tensor in place: {refusal}") from refusal


def _note_memory(storage: Any, memory: _native.Memory) -> None:
    """All the views of a storage have the one Python object for it, whose attributes come before its methods."""
    # Those that a forked child inherits are not its to close.
    vars(storage).setdefault("_udapl_memories", {}).setdefault(os.getpid(), _native.Memories()).add(memory)


def _resize_on_gpu(reference: weakref.ref[Any], size: int) -> object:
    """FSDP frees a parameter's memory so. PyTorch has no way to forbid that on a GPU."""
    storage: Any = reference()
    memories = storage._udapl_memories.get(os.getpid())
    if memories is not None and memories.is_in_use():
        raise RuntimeError("the storage is registered with udapl, and cannot be resized; close its Memory first")
    return type(storage).resize_(storage, size)


def _close_before_sharing(storage: Any) -> None:
    for method in (_BY_DESCRIPTOR, _BY_NAME):
        setattr(storage, method, functools.partial(_share, weakref.ref(storage), method))


def _share(reference: weakref.ref[Any], method: str, *arguments: object) -> object:
    """Were the memory left open on the old pages, peers would read and write a tensor that is no longer there."""
    storage: Any = reference()
    memories = storage._udapl_memories.get(os.getpid())
    if memories is not None and memories.is_in_use() and _shared_by(storage) != method:
        _logger.warning(
            "closing a registered tensor's memory and its loans, since PyTorch is moving it to shared memory; "
            "call share_memory_() before registering it"
        )
        memories.close()
    return getattr(type(storage), method)(storage, *arguments)


def _shared_by(storage: Any) -> str | None:
    """The method that would leave it where it is."""
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return _BY_NAME
    return _BY_DESCRIPTOR
