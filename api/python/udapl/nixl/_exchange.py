"""Swapping metadata by address and port, for programs that have no channel of their own.

Metadata admits whoever has it. So this goes through a `udapl.Agent`, which admits the same user on the same host, or
else those who have the same UDAPL_SECRET. A request is one notification, whose first byte says what it is, and so is
its answer.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

import udapl

from ._errors import nixlBackendError, nixlInvalidParamError, nixlNotAllowedError
from .logging import get_logger

if TYPE_CHECKING:
    from ._api import nixl_agent

SEND, FETCH, INVALIDATE = b"S", b"F", b"I"
_DONE, _FAILED = b"+", b"-"
# A request to load metadata includes a connect.
_TIMEOUT = 30.0
_logger = get_logger("api")


def listen(owner: nixl_agent, host: str, port: int) -> None:
    """Answers requests for as long as `owner` lives."""
    agent = udapl.Agent()
    weakref.finalize(owner, agent.close)
    try:
        listener = agent.listen(f"{host}:{port}")
    except udapl.Error as error:
        raise nixlBackendError.because(f"cannot listen for metadata: {error}") from None
    threading.Thread(target=_accept, args=(listener, weakref.ref(owner)), name="udapl-nixl", daemon=True).start()


def _accept(listener: udapl.Listener, owner: weakref.ref[nixl_agent]) -> None:
    while True:
        try:
            peer = listener.accept()
        except udapl.Error:
            return
        threading.Thread(target=_serve, args=(peer, owner), name="udapl-nixl", daemon=True).start()


def _serve(peer: udapl.Peer, owner: weakref.ref[nixl_agent]) -> None:
    try:
        with peer:
            request, agent = peer.notification(timeout=_TIMEOUT), owner()
            if request and agent is not None:
                peer.notify(_answer(agent, request[:1], request[1:]), timeout=_TIMEOUT)
    except udapl.Error as error:
        _logger.warning("a request for metadata failed: %s", error)


def _answer(agent: nixl_agent, kind: bytes, body: bytes) -> bytes:
    try:
        if kind == FETCH:
            return _DONE + agent.get_agent_metadata()
        if kind == SEND:
            agent.add_remote_agent(body)
        elif kind == INVALIDATE:
            agent.remove_remote_agent(body)
        return _DONE
    except Exception as error:
        return _FAILED + str(error).encode()


def request(host: str, port: int, kind: bytes, body: bytes = b"") -> bytes | None:
    """As in NIXL, a listener that is not there is only logged, since programs ask until it is."""
    if not host:
        raise nixlInvalidParamError.because("give the peer's address and port; udapl does not use etcd")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        with udapl.Agent() as agent:
            peer = agent.connect(address)
            peer.notify(kind + body, timeout=_TIMEOUT)
            answer = peer.notification(timeout=_TIMEOUT) or _FAILED + b"its agent has gone"
    except udapl.WrongSecretError:
        why = f"the listener at {address} gives metadata to its own user on its own host, or to the same UDAPL_SECRET"
        raise nixlNotAllowedError.because(why) from None
    except udapl.Error as error:
        answer = _FAILED + str(error).encode()
    if answer.startswith(_DONE):
        return answer[1:]
    _logger.error("cannot swap metadata with %s: %s", address, answer[1:].decode(errors="replace"))
    return None
