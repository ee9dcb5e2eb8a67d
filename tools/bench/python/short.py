"""Prints the thousands of short operations that two processes make in a second, and each one's processor time.

    short.py CONTENDER WORK COUNT

| Work | One operation |
|---|---|
| read | A prepared read of 4 KiB |
| read-notify | The same, with a notification that the owner takes |
| tensors | A prepared read of 4 pages of 4 KiB from each of 64 tensors, with a notification |
| stream | A notification, back to back |
| ping-pong | A notification each way |

Reads take turns among several prepared batches, and all their bytes are checked after the last. Each notification is
checked. Run this in a network namespace that has only loopback.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl_transfer import runner
from numpy.typing import NDArray

PAGE = 4096
PAGES = 64
BATCHES = 8
TEXT = b"request 0123456789"


class Udapl:
    def __init__(self, name: str, role: str, count: int) -> None:
        import udapl

        self.agent = udapl.Agent(name=role, transports="shm")
        self.tensors: list[NDArray[np.uint8]]
        if name == "udapl-allocated":
            allocations = [self.agent.allocate(PAGES * PAGE) for _ in range(count)]
            self.tensors, self.memories = [it.array() for it in allocations], udapl.MemorySet(allocations)
        else:
            self.tensors = [np.zeros(PAGES * PAGE, np.uint8) for _ in range(count)]
            self.memories = self.agent.register(self.tensors)

    def offer(self) -> Any:
        self.listener = self.agent.listen("127.0.0.1:0")
        return self.listener.address, self.memories.lend().descriptor

    def meet(self, offer: Any, is_owner: bool) -> None:
        self.peer, self.theirs = self.listener.accept() if is_owner else self.agent.connect(offer[0]), offer[1]
        self.send = self.peer.send

    def prepare(self, local: list[int], remote: list[int], text: bytes | None) -> Callable[[], None]:
        import udapl

        batch, run = udapl.Batch.read(self.memories, self.theirs, local, remote, page_size=PAGE), self.peer.run
        return (lambda: run(batch, send=text)) if text else lambda: run(batch)

    def receive(self) -> list[bytes]:
        return [self.peer.notification() or b""]


class Nixl:
    def __init__(self, name: str, role: str, count: int) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        has_thread = name == "nixl-thread" and role == "owner"
        self.agent = nixl_agent(role, nixl_agent_config(has_thread, False, 0, backends=[]))
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.tensors = [np.zeros(PAGES * PAGE, np.uint8) for _ in range(count)]
        self.agent.register_memory([(it.ctypes.data, it.nbytes, 0, "") for it in self.tensors], "DRAM")

    def offer(self) -> Any:
        return self.agent.get_agent_metadata(), [it.ctypes.data for it in self.tensors]

    def meet(self, offer: Any, is_owner: bool) -> None:
        self.peer, self.theirs = self.agent.add_remote_agent(offer[0]), offer[1]
        self.name = "initiator" if is_owner else "owner"

    def send(self, text: bytes) -> None:
        self.agent.send_notif(self.name, text)

    def prepare(self, local: list[int], remote: list[int], text: bytes | None) -> Callable[[], None]:
        agent = self.agent

        def ranges(starts: list[int], pages: list[int]) -> Any:
            return agent.get_xfer_descs([(start + page * PAGE, PAGE, 0) for start in starts for page in pages], "DRAM")

        ours = ranges([it.ctypes.data for it in self.tensors], local)
        request = agent.initialize_xfer("READ", ours, ranges(self.theirs, remote), self.peer, text or b"")
        return runner(agent, request)

    def receive(self) -> list[bytes]:
        while not (arrived := self.agent.get_new_notifs()):
            pass
        texts: list[bytes] = arrived[self.name]
        return texts


def contents(tensor: int) -> NDArray[np.uint8]:
    return np.frombuffer(np.random.default_rng(tensor).bytes(PAGES * PAGE), np.uint8)


def start(name: str, work: str, role: str, other: Connection) -> Udapl | Nixl:
    side = (Udapl if name.startswith("udapl") else Nixl)(name, role, 64 if work == "tensors" else 1)
    for index, tensor in enumerate(side.tensors):
        tensor[:] = contents(index) if role == "owner" else 0
    other.send(side.offer())
    side.meet(other.recv(), role == "owner")
    return side


def own(name: str, work: str, initiator: Connection) -> None:
    """Serves until each `end`, and answers that with the notifications that it has had and its processor time."""
    side, count = start(name, work, "owner", initiator), 0
    while True:
        for text in side.receive():
            if text == b"end":
                side.send(f"{count} {time.process_time()}".encode())
                count = 0
            elif text != TEXT:
                os._exit(1)
            else:
                count += 1
                if work == "ping-pong":
                    side.send(text)


def measure(name: str, work: str, count: int, owner: Connection) -> tuple[float, float]:
    side, random = start(name, work, "initiator", owner), np.random.default_rng(1)
    shape = (BATCHES, 4 if work == "tensors" else 1)
    local, remote = (random.permutation(PAGES)[: shape[0] * shape[1]].reshape(shape) for _ in range(2))
    send, receive = side.send, side.receive

    def ping_pong() -> None:
        send(TEXT)
        if receive() != [TEXT]:
            raise SystemExit("a notification arrived wrong")

    if work in ("stream", "ping-pong"):
        operations = [ping_pong if work == "ping-pong" else lambda: send(TEXT)] * BATCHES
    else:
        text = None if work == "read" else TEXT
        operations = [side.prepare(*pages, text) for pages in zip(local.tolist(), remote.tolist(), strict=True)]

    def run(rounds: int) -> float:
        for operation in operations * rounds:
            operation()
        send(b"end")
        seen, processor = receive()[0].split()
        if int(seen) != (0 if work == "read" else rounds * BATCHES):
            raise SystemExit("a notification was lost")
        return float(processor) + time.process_time()

    run(count // BATCHES // 4 + 10)
    for tensor in side.tensors:
        tensor[:] = 0
    rounds, processor, began = count // BATCHES + 1, run(0), time.perf_counter()
    processor, elapsed = run(rounds) - processor, time.perf_counter() - began
    for index, tensor in enumerate([] if work in ("stream", "ping-pong") else side.tensors):
        if not np.array_equal(tensor.reshape(-1, PAGE)[local], contents(index).reshape(-1, PAGE)[remote]):
            raise SystemExit("a page arrived wrong")
    return rounds * BATCHES / elapsed / 1e3, processor / (rounds * BATCHES) * 1e6


def main() -> None:
    (name, work, count), (ours, theirs) = sys.argv[1:], multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=own, args=(name, work, theirs))
    owner.start()
    theirs.close()
    try:
        print(*measure(name, work, int(count), ours), flush=True)
    finally:
        owner.kill()
    # NIXL can crash while the interpreter finalises.
    os._exit(0)


if __name__ == "__main__":
    main()
