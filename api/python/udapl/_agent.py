"""The first object of a program."""

from __future__ import annotations

import atexit
from collections.abc import Iterable, Mapping
from typing import Any, overload

from . import _exporters, _log, _native
from ._native import Memory
from ._sets import MemorySet


def _names(given: Iterable[str] | str) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class Agent(_native.Agent):
    """Registers memory, and connects to peers. They can reach whatever it lends, and nothing else.

    Closing it closes its listeners, its peers and its memory. Any thread may use it, but a child
    process needs one of its own.
    """

    def __init__(
        self,
        *,
        name: str = "",
        secret: bytes | str | None = None,
        insecure: bool = False,
        transports: Iterable[str] | str | None = None,
        cards: Iterable[str] | str = (),
        interfaces: Iterable[str] | str = (),
        connect_timeout: float = 10.0,
    ) -> None:
        """`name` is what its peers call it, in `Peer.name` and in their errors.

        `transports` has some of 'shm', 'rdma' and 'tcp', and by default all. `cards` and `interfaces` name those to
        use, such as 'mlx5_0', or to leave out, such as '^docker*'. UDAPL_TRANSPORTS, UDAPL_CARDS and UDAPL_INTERFACES
        narrow them further.

        It admits only the same user on the same host, in either direction. With a `secret`, or else UDAPL_SECRET, it
        admits the peers that have the same, and with `insecure` anyone who has set that too. The secret never crosses
        the wire, but the data is not encrypted.
        """
        _log.start()
        if not isinstance(secret, str | bytes | bytearray | None):
            raise TypeError(f"a secret is bytes or a string, not '{type(secret).__name__}'")
        key = secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
        key = None if key is None else bytes(key)
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, not '{type(name).__name__}'")
        settings = {
            "name": name,
            "secret": key,
            "insecure": insecure,
            "transports": _names(("shm", "rdma", "tcp") if transports is None else transports),
            "cards": _names(cards),
            "interfaces": _names(interfaces),
            "connect_timeout": connect_timeout,
        }
        self._open(settings)

    @overload
    def register(self, data: list[Any] | tuple[Any, ...] | Mapping[str, Any]) -> MemorySet: ...  # type: ignore[overload-overlap]
    @overload
    def register(self, data: object) -> Memory: ...
    def register(self, data: object) -> Memory | MemorySet:
        """Registers anything that has the buffer protocol, DLPack or `__cuda_array_interface__`, with no copy.

        It must be dense, in any order of its dimensions, and its bytes move in the order of its memory. It is kept
        alive while it is in use, and if it is read-only, it can only be a source. It cannot be resized meanwhile, and
        PyTorch's moving a tensor to shared memory closes the `Memory`.

        A list of such objects, or a dictionary of them by name, gives a `MemorySet`.
        """
        if isinstance(data, list | tuple | Mapping):
            return MemorySet._of(data, lambda each: _exporters.register(self, each))
        return _exporters.register(self, data)


@atexit.register
def _close_peers() -> None:
    _native.close_peers_for_exit()
    _log.stop()
