"""Moves scattered pages of a KV cache from a prefill process to a decode process, checks them, and prints the speed.

With no option it starts both. On two hosts, run it with --listen on one and --connect on the other,
with the same UDAPL_SECRET.
"""

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import udapl

PAGE_SIZE = 32 * 1024
WORDS = PAGE_SIZE // 4
ROUNDS = 5


def contents(pages: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Stands in for a model: each word of the cache holds its own number."""
    return (pages[:, None] * WORDS + np.arange(WORDS)).astype(np.uint32)


def prefill(address: str, pages: int, parent: Connection | None = None) -> None:
    """Lends its cache to one peer, until that has said that it is done."""
    with udapl.Agent() as agent:
        cache = agent.allocate(2 * pages * PAGE_SIZE)
        cache.array(np.uint32, (-1, WORDS))[:] = contents(np.arange(2 * pages))
        listener = agent.listen(address)
        print(f"prefill: listening at {listener.address}", flush=True)
        if parent is not None:
            parent.send(listener.address)
        with listener.accept() as peer, cache.lend() as loan:
            peer.notify(bytes(loan.descriptor))
            notifications = list(iter(peer.notification, None))
        print(f"prefill: got {len(notifications)} notifications")


def decode(address: str, pages: int) -> None:
    """Pulls half of the peer's pages into free pages of its own."""
    cache = np.zeros((2 * pages, WORDS), np.uint32)
    with udapl.Agent() as agent, agent.connect(address) as peer, agent.register(cache) as memory:
        theirs = udapl.Descriptor(peer.notification(timeout=60) or b"")
        random = np.random.default_rng(1)
        local, remote = random.permutation(2 * pages)[:pages], random.permutation(theirs.nbytes // PAGE_SIZE)[:pages]
        batch = udapl.Batch.read(memory, theirs, local, remote, page_size=PAGE_SIZE)
        times = []
        for _ in range(ROUNDS):
            cache[:] = 0
            start = time.perf_counter()
            peer.run(batch, notify=b"pulled", timeout=60)
            times.append(time.perf_counter() - start)
            if not np.array_equal(cache[local], contents(remote)):
                raise SystemExit("decode: a page arrived wrong")
        used = ", ".join(path.transport for path in peer.paths() if path.nbytes > 0)
        speed = pages * PAGE_SIZE / float(np.median(times)) / 1e9
        print(f"decode: {pages} pages of 32 KiB arrived right by {used}, at {speed:.3g} GB/s (median of {ROUNDS})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--listen", metavar="ADDRESS", help="be the prefill side, at an address such as 0.0.0.0:7000")
    side.add_argument("--connect", metavar="ADDRESS", help="be the decode side")
    parser.add_argument("--pages", type=int, default=2000, help="how many to move, of twice as many (2000)")
    options = parser.parse_args()
    if options.listen:
        prefill(options.listen, options.pages)
    elif options.connect:
        decode(options.connect, options.pages)
    else:
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.Process(target=prefill, args=("127.0.0.1:0", options.pages, theirs), daemon=True)
        child.start()
        theirs.close()
        decode(ours.recv(), options.pages)
        child.join()
        raise SystemExit(child.exitcode)


if __name__ == "__main__":
    main()
