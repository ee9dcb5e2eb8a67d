"""The helpers with which NIXL's examples make and check memory."""

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_ALIGNMENT = 4096
_libc = ctypes.CDLL(None)


def malloc_passthru(size: int) -> int:
    """The address of new memory that begins on a page."""
    address = ctypes.c_void_p()
    if _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(_ALIGNMENT), ctypes.c_size_t(size)):
        raise MemoryError(f"cannot allocate {size} bytes")
    return address.value or 0


def free_passthru(address: int) -> None:
    _libc.free(ctypes.c_void_p(address))


def ba_buf(address: int, size: int) -> None:
    """Fills memory with the byte 0xba."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(one: int, other: int, size: int) -> None:
    if _libc.memcmp(ctypes.c_void_p(one), ctypes.c_void_p(other), ctypes.c_size_t(size)):
        raise AssertionError(f"the {size} bytes at {one:#x} and at {other:#x} differ")
