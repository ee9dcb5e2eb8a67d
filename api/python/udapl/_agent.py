"""The first object of a program, and its listeners."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable
from typing import SupportsIndex, TypeVar

from . import _exporters, _log, _native
from ._columns import size
from ._errors import InvalidError
from ._memory import Allocation, Loan, Memory
from ._peer import Peer
from ._resource import Members, Resource, release_all
from ._waiting import Deadline, finish, note_exit, wait, wait_async

R = TypeVar("R", bound=Resource)


class Agent(Resource):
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
        self._native: _native.Agent | None = _native.Agent(key, insecure, names, connect_timeout)
        self._members: Members[Resource] = Members()
        self._loans: set[Loan] = set()
        _agents.add(self)

    def register(self, data: object) -> Memory:
        """Registers anything that has the buffer protocol or, on the CPU, DLPack, with no copy.

        It must be C-contiguous, and is kept alive while it is in use. If it is read-only, it can only be a source.
        """
        return self._adopt(Memory(_exporters.register(self._open(), data), self._loans))

    def allocate(self, nbytes: SupportsIndex) -> Allocation:
        """Allocates zeros that peers on shm can map, which is faster for the side that lends."""
        return self._adopt(Allocation(self._open().allocate(size("nbytes", nbytes)), self._loans))

    def listen(self, address: str) -> Listener:
        """Listens at an address such as '0.0.0.0:7000', on every path that can serve it. Port 0 takes a free one."""
        return self._adopt(Listener(wait(self._open().listen(_checked(address))), self))

    async def listen_async(self, address: str) -> Listener:
        """The asyncio form of `listen`."""
        return self._adopt(Listener(await wait_async(self._open().listen(_checked(address))), self))

    def connect(self, address: str) -> Peer:
        """Connects to the listener at an address such as 'host:7000', by every path that reaches it."""
        return self._adopt(Peer(wait(self._open().connect(_checked(address))), self))

    async def connect_async(self, address: str) -> Peer:
        """The asyncio form of `connect`."""
        return self._adopt(Peer(await wait_async(self._open().connect(_checked(address))), self))

    def _open(self) -> _native.Agent:
        if (native := self._native) is None:
            raise InvalidError("the agent is closed")
        return native

    def _adopt(self, member: R) -> R:
        self._members.add(member)
        if self._native is None:
            # Another thread or task has closed the agent meanwhile.
            member._stop()
            raise InvalidError("the agent is closed")
        return member

    def _stop(self) -> list[_native.Call[None]]:
        self._native = None
        return [call for member in self._members.snapshot() for call in member._stop()]

    def _release(self) -> None:
        release_all(self._members.snapshot())


class Listener(Resource):
    """Takes peers at an address. Closing it ends any `accept`, and leaves the peers that it gave connected."""

    def __init__(self, native: _native.Listener, agent: Agent) -> None:
        self._native = native
        self._agent = agent

    @property
    def address(self) -> str:
        """The address that it listens on, with the port that it took."""
        return self._native.address

    def accept(self, *, timeout: float | None = None) -> Peer:
        """Waits for a peer. Up to 1,024 can connect while nothing is waiting."""
        native = wait(self._native.accept(), Deadline(timeout, "peer"))
        return self._agent._adopt(Peer(native, self._agent))

    async def accept_async(self, *, timeout: float | None = None) -> Peer:
        """The asyncio form of `accept`."""
        native = await wait_async(self._native.accept(), Deadline(timeout, "peer"))
        return self._agent._adopt(Peer(native, self._agent))

    def _stop(self) -> list[_native.Call[None]]:
        self._native.close()
        return []

    def __repr__(self) -> str:
        return f"<udapl.Listener at {self.address}>"


def _checked(address: str) -> str:
    if not isinstance(address, str):
        raise TypeError(f"an address is a string such as 'host:7000', not {address!r}")
    return address


_agents: Members[Agent] = Members()


@atexit.register
def _close_peers() -> None:
    """Memory needs nothing: the native module holds each object for as long as a batch or a peer can reach it."""
    note_exit()
    members = [member for agent in _agents.snapshot() for member in agent._members.snapshot()]
    for call in [call for member in members if isinstance(member, Peer) for call in member._stop()]:
        finish(call)
    _log.stop()


os.register_at_fork(after_in_child=_agents.clear)
