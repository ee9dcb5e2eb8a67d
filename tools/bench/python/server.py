"""Prints the thousands of requests that a cache server answers in a second, and the processor's microseconds for each.

    server.py CONTENDER CLIENTS REQUESTS

Each client is a process that asks for one page of 4 KiB after another, and checks it. `udapl` lends the page for each
request, and takes it back when the client's next request says that it has been read. `asyncio` sends it over TCP.
"""

import asyncio
import multiprocessing
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

import numpy as np

PAGE = 4096
PAGES = 1024
WARM_UP = 100
CACHE = np.random.default_rng(0).bytes(PAGES * PAGE)


def serve_loans(parent: Connection) -> None:
    import udapl

    agent = udapl.Agent()
    cache, listener = agent.allocate(len(CACHE)), agent.listen("127.0.0.1:0")
    cache.buffer[:] = CACHE
    pool, loans = cache.lend(), dict[udapl.Peer, udapl.Loan]()
    listener.accept_all()
    parent.send(listener.address)
    while True:
        peer, request = agent.notification()
        if peer in loans:
            loans[peer].close()
        loan = loans[peer] = pool.lend(peer, int(request), page_size=PAGE)
        peer.send(bytes(loan.descriptor))


def borrow(address: str, page: bytearray) -> Callable[[int], None]:
    import udapl

    agent = udapl.Agent()
    peer, memory = agent.connect(address), agent.register(page)

    def fetch(number: int) -> None:
        peer.send(b"%4d" % number)
        peer.run(udapl.Batch.read(memory, udapl.Descriptor(peer.notification() or b"")))

    return fetch


def serve_sockets(parent: Connection) -> None:
    cache = memoryview(CACHE)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while request := await reader.read(4):
            writer.write(cache[int(request) * PAGE :][:PAGE])
            await writer.drain()

    async def serve() -> None:
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        parent.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())


def download(port: int, page: bytearray) -> Callable[[int], None]:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fetch(number: int) -> None:
        connection.sendall(b"%4d" % number)
        connection.recv_into(page, PAGE, socket.MSG_WAITALL)

    return fetch


def ask(connect: Callable[[bytearray], Callable[[int], None]], seed: int, count: int, barrier: Barrier) -> None:
    page = bytearray(PAGE)
    fetch = connect(page)
    for requests in (WARM_UP, count):
        for number in np.random.default_rng(seed).integers(PAGES, size=requests).tolist():
            fetch(number)
            if not CACHE.startswith(page, number * PAGE):
                barrier.abort()
        barrier.wait()
    barrier.wait()


def processor_time(process: int | None) -> float:
    """Linux numbers the clock of a process after its id."""
    return time.clock_gettime(~(process or 0) << 3 | 2)


def main() -> None:
    name, (clients, count), context = sys.argv[1], map(int, sys.argv[2:]), multiprocessing.get_context("fork")
    (ours, theirs), barrier = context.Pipe(), context.Barrier(clients + 1)
    processes = [context.Process(target=serve_loans if name == "udapl" else serve_sockets, args=(theirs,), daemon=True)]
    processes[0].start()
    address = ours.recv()

    def connect(page: bytearray) -> Callable[[int], None]:
        return (borrow if name == "udapl" else download)(address, page)

    for seed in range(clients):
        processes.append(context.Process(target=ask, args=(connect, seed, count, barrier), daemon=True))
        processes[-1].start()
    marks = []
    for _ in range(2):
        barrier.wait(timeout=120)
        marks.append(np.array([time.perf_counter(), sum(processor_time(process.pid) for process in processes)]))
    elapsed, processor = marks[1] - marks[0]
    print(clients * count / elapsed / 1e3, processor / (clients * count) * 1e6)


if __name__ == "__main__":
    main()
