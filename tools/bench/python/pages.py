"""Prints the gigabytes a second at which one process pulls scattered pages of another's array into its own,
and the microseconds of processor time that both take for a batch.

    pages.py CONTENDER PAGE_SIZE PAGES RUNS

Each array has twice as many pages as move, and each side's pages lie in a seeded random order. A batch is prepared as
far as the contender allows, and warmed up. Every timed run starts on a cleared target, and is checked. The peers open
listening sockets of their own choosing, so run this in a network namespace that has only loopback.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl_transfer import runner
from numpy.typing import NDArray

WARM_UP = 2
Pool = NDArray[np.uint8]


@dataclass
class Work:
    page_size: int
    pages: int

    @property
    def pool_size(self) -> int:
        return 2 * self.pages * self.page_size

    def order(self, seed: int) -> NDArray[np.int64]:
        return np.random.default_rng(seed).permutation(2 * self.pages)[: self.pages]

    def source(self) -> Pool:
        return np.frombuffer(np.random.default_rng(0).bytes(self.pool_size), np.uint8)


class Udapl:
    def __init__(self, name: str, work: Work, _role: str) -> None:
        import udapl

        self.work, self.agent = work, udapl.Agent(transports="tcp" if name == "udapl-tcp" else "shm")
        self.memory: udapl.Memory
        if name == "udapl-allocated":
            self.memory = self.agent.allocate(work.pool_size)
            self.pool: Pool = self.memory.array()
        else:
            self.pool = np.zeros(work.pool_size, np.uint8)
            self.memory = self.agent.register(self.pool)

    def offer(self) -> Any:
        self.listener = self.agent.listen("127.0.0.1:0")
        return self.listener.address, self.memory.lend().descriptor

    def prepare(self, offer: Any, local: NDArray[np.int64], remote: NDArray[np.int64]) -> Callable[[], None]:
        import udapl

        peer = self.agent.connect(offer[0])
        batch = udapl.Batch.read(self.memory, offer[1], local, remote, page_size=self.work.page_size)
        return lambda: peer.run(batch, send=b"done")


class Nixl:
    def __init__(self, _name: str, work: Work, role: str) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.work, self.pool = work, np.zeros(work.pool_size, np.uint8)
        # The owner needs its progress thread. One beside the initiator's polling would halve the speed on two cores.
        self.agent = nixl_agent(role, nixl_agent_config(role == "owner", False, 0, backends=[]))
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")

    def offer(self) -> Any:
        return self.agent.get_agent_metadata(), self.pool.ctypes.data

    def prepare(self, offer: Any, local: NDArray[np.int64], remote: NDArray[np.int64]) -> Callable[[], None]:
        agent, size = self.agent, self.work.page_size

        def ranges(start: int, pages: NDArray[np.int64]) -> Any:
            return agent.get_xfer_descs([(start + page * size, size, 0) for page in pages.tolist()], "DRAM")

        ours, theirs = ranges(self.pool.ctypes.data, local), ranges(offer[1], remote)
        request = agent.initialize_xfer("READ", ours, theirs, agent.add_remote_agent(offer[0]), b"done")
        return runner(agent, request)


class Mooncake:
    def __init__(self, _name: str, work: Work, _role: str) -> None:
        # With its default queues, a batch of 16,000 pages fails.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "65535"
        os.environ["MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER"] = "65535"
        os.environ["MC_TCP_ADMISSION_TIMEOUT_MS"] = "60000"
        os.environ["MC_TCP_ENABLE_CONNECTION_POOL"] = "1"
        os.environ["MC_TCP_SLICE_SIZE"] = str(1 << 20)
        from mooncake.engine import TransferEngine

        self.work, self.pool, self.engine = work, np.zeros(work.pool_size, np.uint8), TransferEngine()
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.check(self.engine.register_memory(self.pool.ctypes.data, self.pool.nbytes))

    @staticmethod
    def check(status: int) -> None:
        if status != 0:
            raise SystemExit(f"Mooncake's call failed with {status}")

    def offer(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data

    def prepare(self, offer: Any, local: NDArray[np.int64], remote: NDArray[np.int64]) -> Callable[[], None]:
        size = self.work.page_size
        ours, theirs = (self.pool.ctypes.data + local * size).tolist(), (offer[1] + remote * size).tolist()
        sizes = [size] * len(ours)
        return lambda: self.check(self.engine.batch_transfer_sync_read(offer[0], ours, theirs, sizes))


CONTENDERS: dict[str, type[Udapl | Nixl | Mooncake]] = {
    "udapl": Udapl,
    "udapl-allocated": Udapl,
    "udapl-tcp": Udapl,
    "nixl": Nixl,
    "mooncake": Mooncake,
}


def own(name: str, work: Work, parent: Connection) -> None:
    side = CONTENDERS[name](name, work, "owner")
    side.pool[:] = work.source()
    parent.send(side.offer())
    parent.poll(None)
    os._exit(0)


def pull(name: str, work: Work, runs: int, owner: Connection, owner_id: int) -> tuple[float, float]:
    side, local, remote = CONTENDERS[name](name, work, "initiator"), work.order(1), work.order(2)
    expected = work.source().reshape(-1, work.page_size)[remote]
    run, times = side.prepare(owner.recv(), local, remote), []

    def clocks() -> NDArray[np.float64]:
        """Linux numbers the clock of a process after its id."""
        return np.array([time.perf_counter(), time.process_time() + time.clock_gettime(~owner_id << 3 | 2)])

    for _ in range(WARM_UP + runs):
        side.pool[:] = 0
        start = clocks()
        run()
        times.append(clocks() - start)
        if not np.array_equal(side.pool.reshape(-1, work.page_size)[local], expected):
            raise SystemExit("a page arrived wrong")
    elapsed, processor = np.median(times[WARM_UP:], axis=0)
    return work.pages * work.page_size / elapsed / 1e9, processor * 1e6


def main() -> None:
    name, (page_size, pages, runs) = sys.argv[1], map(int, sys.argv[2:])
    work, (ours, theirs) = Work(page_size, pages), multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=own, args=(name, work, theirs))
    owner.start()
    theirs.close()
    try:
        print(*pull(name, work, runs, ours, owner.pid or 0), flush=True)
    finally:
        owner.kill()
    # NIXL can crash while the interpreter finalises.
    os._exit(0)


if __name__ == "__main__":
    main()
