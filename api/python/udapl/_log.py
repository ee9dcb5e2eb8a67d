"""Hands the library's log to `logging`, on a thread that the first agent of a process starts."""

from __future__ import annotations

import logging
import os
import socket
import threading
import traceback

from . import _native

_logger = logging.getLogger("udapl")
_END = b"\0"
_lock = threading.Lock()
_running: tuple[threading.Thread, socket.socket] | None = None


def _forward(reader: socket.socket) -> None:
    with reader:
        while (packet := reader.recv(1 << 16)) not in (_END, b""):
            try:
                _logger.log(packet[0], "%s", packet[1:].decode(errors="replace"))
                if lost := _native.take_lost_records():
                    _logger.info("%d records came faster than they were handled, and were dropped", lost)
            except Exception:
                # The program's handler has failed, and later records must still reach it.
                traceback.print_exc()


def start() -> None:
    global _running
    with _lock:
        if _running is None:
            reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            # The program may have set a default timeout.
            reader.setblocking(True)
            writer.setblocking(True)
            thread = threading.Thread(target=_forward, args=(reader,), name="udapl-log", daemon=True)
            thread.start()
            _native.log_to(os.dup(writer.fileno()))
            _running = thread, writer


def stop() -> None:
    """Returns once every record so far has been handled."""
    if _running is not None:
        thread, writer = _running
        with writer:
            if thread.is_alive():
                writer.send(_END)
        thread.join()


def _forget_parents() -> None:
    global _lock, _running
    _native.log_to(-1)
    if _running is not None:
        _running[1].close()
    _lock, _running = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parents)
