"""Prints the microseconds that one request takes through NIXL's interface, on NIXL or under udapl-nixl.

    nixl_requests.py nixl|udapl any|tcp OWNER OPERATION LAYERS PAGES PAGE_SIZE MILLISECONDS

As in vLLM, each layer is a region, and a request makes a transfer from prepared lists, posts it with a notification,
spins until it is done and releases it. It moves PAGES scattered pages of each layer. The OWNER `sleeps` and leaves the
work to its library's thread, or `polls` with none. Every byte and every notification is checked. NIXL opens listening
sockets of its own choosing, so run this in a network namespace that has only loopback.
"""

import multiprocessing
import os
import sys
import time
import zlib
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl._api import nixl_agent, nixl_agent_config
from numpy.typing import NDArray

# The requests take these turns among each layer's pages.
TURNS = 2


@dataclass
class Work:
    owner: str
    operation: str
    layers: int
    pages: int
    page_size: int

    def order(self, seed: int) -> NDArray[np.int32]:
        """For each turn, the indices in a prepared list. As with a cache's blocks, all layers have the same."""
        blocks = np.random.default_rng(seed).permutation(TURNS * self.pages).reshape(TURNS, 1, self.pages)
        firsts = TURNS * self.pages * np.arange(self.layers).reshape(1, -1, 1)
        return (firsts + blocks).reshape(TURNS, -1).astype(np.int32)


class Side:
    def __init__(self, work: Work, name: str, is_source: bool) -> None:
        self.work, self.order = work, work.order(name == "owner")
        self.pool = np.zeros((work.layers, TURNS * work.pages, work.page_size), np.uint8)
        self.pool.reshape(-1)[:] = np.frombuffer(np.random.default_rng(0).bytes(self.pool.size), np.uint8) * is_source
        # A thread beside the initiator's polling would halve NIXL's speed on two cores.
        has_thread = name == "owner" and work.owner == "sleeps"
        self.agent = nixl_agent(name, nixl_agent_config(has_thread, False, 0, backends=[]))
        # Otherwise UCX uses no shared memory.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.agent.register_memory([(layer.ctypes.data, layer.nbytes, 0, "") for layer in self.pool], "DRAM")

    def prepare(self, name: bytes | str, base: int) -> Any:
        size = self.work.page_size
        pages = [(base + page * size, size, 0) for page in range(self.pool.size // size)]
        return self.agent.prep_xfer_dlist(name, pages, "DRAM")

    def digest(self) -> int:
        return zlib.crc32(self.pool.reshape(-1, self.work.page_size)[self.order.reshape(-1)].data)


def own(work: Work, parent: Connection) -> None:
    side, count = Side(work, "owner", work.operation == "READ"), 0
    parent.send((side.agent.get_agent_metadata(), side.pool.ctypes.data))
    while True:
        notifications = side.agent.get_new_notifs().get("initiator", [])
        count += notifications.count(b"done")
        if b"end" in notifications:
            parent.send((count, side.digest()))
        if work.owner == "sleeps":
            time.sleep(0.002)


def initiate(work: Work, seconds: float, owner: Connection) -> float:
    side = Side(work, "initiator", work.operation == "WRITE")
    (metadata, base), agent = owner.recv(), side.agent
    name = agent.add_remote_agent(metadata)
    local, remote = side.prepare("", side.pool.ctypes.data), side.prepare(name, base)
    turns, count = list(zip(side.order, work.order(True), strict=True)), 0

    def run_for(seconds: float) -> float:
        nonlocal count
        start, first = time.perf_counter(), count
        while (took := time.perf_counter() - start) < seconds:
            for ours, theirs in turns:
                handle = agent.make_prepped_xfer(work.operation, local, ours, remote, theirs, b"done")
                state = agent.transfer(handle)
                while state == "PROC":
                    state = agent.check_xfer_state(handle)
                agent.release_xfer_handle(handle)
            count += TURNS
        return took / (count - first)

    run_for(seconds / 4)
    if work.operation == "READ":
        side.pool[:] = 0
    each = run_for(seconds)
    agent.send_notif(name, b"end")
    while not owner.poll(0.001):
        agent.get_new_notifs()
    if owner.recv() != (count, side.digest()):
        raise SystemExit("a page or a notification arrived wrong")
    return each * 1e6


def main() -> None:
    (library, path, manner, operation), (layers, pages, page_size, milliseconds) = sys.argv[1:5], map(int, sys.argv[5:])
    if path == "tcp":
        os.environ.update(UDAPL_TRANSPORTS="tcp", UCX_TLS="tcp")
    if library == "udapl" and not nixl_agent.__module__.startswith("udapl"):
        os.execv(sys.executable, [sys.executable, "-m", "udapl.nixl", sys.executable, *sys.argv])
    work, (ours, theirs) = Work(manner, operation, layers, pages, page_size), multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=own, args=(work, theirs))
    owner.start()
    theirs.close()
    try:
        print(initiate(work, milliseconds / 1000, ours), flush=True)
    finally:
        owner.kill()
    # NIXL can crash while the interpreter finalises.
    os._exit(0)


if __name__ == "__main__":
    main()
