"""The first object of a program."""

from __future__ import annotations

import atexit
from collections.abc import Iterable

from . import _exporters, _log, _native
from ._native import Memory


class Agent(_native.Agent):
    """Registers memory, and connects to peers. They can reach whatever it lends, and nothing else.

    Closing it closes its listeners, its peers and its memory. Any thread may use it, but a child
    process needs one of its own.
    """

    def __init__(
        self,
        *,
        secret: bytes | str | None = None,
        insecure: bool = False,
        transports: Iterable[str] | str | None = None,
        connect_timeout: float = 10.0,
    ) -> None:
        """Opens shm and the host's RDMA devices, as far as UDAPL_TRANSPORTS and `transports` allow them.

        `transports` has some of 'shm', 'rdma' and 'tcp', and by default all.

        It admits only the same user on the same host, in either direction. With a `secret`, or else UDAPL_SECRET, it
        admits the peers that have the same, and with `insecure` anyone who has set that too. The secret never crosses
        the wire, but the data is not encrypted.
        """
        _log.start()
        if not isinstance(secret, str | bytes | bytearray | None):
            raise TypeError(f"a secret is bytes or a string, not '{type(secret).__name__}'")
        key = secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
        key = None if key is None else bytes(key)
        if transports is None:
            transports = ("shm", "rdma", "tcp")
        names = [transports] if isinstance(transports, str) else list(transports)
        self._open(key, insecure, names, connect_timeout)

    def register(self, data: object) -> Memory:
        """Registers anything that has the buffer protocol or, on the CPU, DLPack, with no copy.

        It must be C-contiguous, and is kept alive while it is in use. If it is read-only, it can only be a source.
        It cannot be resized meanwhile, and PyTorch's moving a tensor to shared memory closes the `Memory`.
        """
        return _exporters.register(self, data)


@atexit.register
def _close_peers() -> None:
    _native.close_peers_for_exit()
    _log.stop()
