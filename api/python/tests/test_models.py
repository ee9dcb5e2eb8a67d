"""Many tensors at once, loans of pages, and the agent's one queue."""

import asyncio
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import udapl

PAGE = 4096


def layers(seed, pages=8):
    random = np.random.default_rng(seed)
    return {f"layer {index}": random.integers(256, size=(pages, PAGE), dtype=np.uint8) for index in range(40)}


def test_a_dictionary_is_registered_lent_and_moved_in_one_call_each(pair):
    ours, theirs = layers(1), layers(2)
    with pair.owner.register(theirs).lend() as loans, pair.agent.register(ours) as memories:
        descriptors = udapl.DescriptorSet(bytes(loans.descriptor))
        assert descriptors == pickle.loads(pickle.dumps(descriptors)) and descriptors.nbytes == memories.nbytes
        pair.peer.run(udapl.Batch.read(memories, descriptors, [0, 5], [7, 2], page_size=PAGE), notify=b"pages")
        for name, before in layers(1).items():
            before[[0, 5]] = theirs[name][[7, 2]]
            assert np.array_equal(ours[name], before)
        whole = udapl.Batch.read(memories, descriptors)
        pair.peer.run(whole, send=b"all")
        assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
        assert [pair.back.notification(), pair.back.notification()] == [b"pages", b"all"]
    with pytest.raises(udapl.InvalidError, match="closed"):
        pair.peer.run(whole)


def test_a_set_that_does_not_fit_is_refused_with_its_member(agent):
    first = bytearray(4)
    with pytest.raises(TypeError) as caught:
        agent.register({"good": first, "bad": 7})
    assert "'bad'" in caught.value.__notes__[0]
    first.append(0)
    descriptors = agent.register([bytearray(4)]).lend().descriptor
    with pytest.raises(udapl.InvalidError, match="no loan for 1"):
        udapl.Batch.read(agent.register([bytearray(4), bytearray(4)]), descriptors)
    for damaged in (bytes(descriptors)[:-1], b"uDS\x01{}\n", b"uDS\x01[[]]\n", b""):
        with pytest.raises(udapl.InvalidError, match="no set of descriptors"):
            udapl.DescriptorSet(damaged)


@pytest.mark.parametrize("width", [8, 256, 3000])
def test_strided_spans_gather_and_scatter(pair, width):
    cache = np.random.default_rng(1).integers(256, size=(3000, 3, width), dtype=np.uint8)
    heads, before = np.zeros((2, 3000, width), np.uint8), cache.copy()
    memory, descriptor = pair.agent.register(heads), pair.owner.register(cache).lend(writable=True).descriptor
    shape = {"length": width, "count": 3000, "remote_stride": 3 * width}
    reads = [udapl.Batch.read(memory, descriptor, head * 3000 * width, (2 - head) * width, **shape) for head in (0, 1)]
    pair.peer.run(udapl.Batch.join(reads))
    assert np.array_equal(heads, before[:, [2, 1]].swapaxes(0, 1))
    pair.peer.run(udapl.Batch.write(memory, descriptor, [0, 3000 * width], [0, 2 * width], **shape))
    assert np.array_equal(cache, before[:, [2, 1, 1]])
    with pytest.raises(udapl.InvalidError, match="overlap"):
        udapl.Batch.write(memory, descriptor, [0, 3000 * width], [0, width - 1], **shape)
    with pytest.raises(udapl.InvalidError, match="outside"):
        udapl.Batch.read(memory, descriptor, 0, 2 * width + 1, **shape)


def test_pages_of_a_pool_are_lent_to_one_peer_and_taken_back(pair):
    theirs, ours = layers(1), layers(2, pages=3)
    pools, memories = pair.owner.register(theirs).lend(writable=True), pair.agent.register(ours)
    other = pair.agent.connect(pair.listener.address)
    with pools.lend(pair.back, [6, 0, 3], page_size=PAGE, writable=True) as loans:
        batch = udapl.Batch.write(memories, loans.descriptor)
        with pytest.raises(udapl.StaleError):
            other.run(batch)
        pair.peer.run(batch)
    with pytest.raises(udapl.StaleError):
        pair.peer.run(batch)
    for name, before in layers(1).items():
        before[[6, 0, 3]] = ours[name]
        assert np.array_equal(theirs[name], before)
    with pytest.raises(udapl.InvalidError, match="outside"):
        pools["layer 0"].lend(pair.back, 8, page_size=PAGE)


def test_an_agent_hears_all_its_peers_and_itself():
    with udapl.Agent(name="server") as server, udapl.Agent(name="client") as client:
        listener = server.listen("127.0.0.1:0")
        peer, itself = client.connect(listener.address), server.connect_to_self()
        assert (peer.name, peer.address, server.notifications()) == ("server", listener.address, [])
        peer.notify(bytes(1 << 20))
        itself.notify(b"note")
        arrived = {sender.name: (sender, text) for sender, text in server.notifications()}
        assert arrived == {"client": (listener.accept(), bytes(1 << 20)), "server": (itself, b"note")}
        with pytest.raises(udapl.TimedOutError):
            server.notification(timeout=0.01)
        itself.send(b"later")
        assert asyncio.run(server.notification_async()) == (itself, b"later")
        assert server.counters()["notifications_received"] == 3
        assert 'udapl_notifications_received_total{agent="server"} 3\n' in server.prometheus()


MANY_PEERS = """
import os, threading, udapl
with udapl.Agent() as agent:
    listener, loan = agent.listen("127.0.0.1:0"), agent.register(bytes(1 << 18)).lend()
    listener.accept_all()
    peers = [agent.connect(listener.address) for _ in range(int(os.environ["PEERS"]) // 2)]
    batch = udapl.Batch.read(agent.register(bytearray(4096)), loan.descriptor, length=4096)
    for transfer in [peer.start(batch, notify=b"") for peer in peers]:
        transfer.wait()
    print(len(agent.peers()), len(os.listdir("/proc/self/task")) - threading.active_count())
"""


def test_a_thousand_peers_share_a_few_threads():
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < 8192:
        pytest.skip(f"a process may have only {limit} descriptors")
    command = ["sh", "-c", 'ulimit -n 8192 && exec "$@"', "sh", sys.executable, "-c", MANY_PEERS]
    done = subprocess.run(command, env={**os.environ, "PEERS": "1000"}, capture_output=True, text=True, check=True)
    peers, threads = map(int, done.stdout.split())
    assert peers == 1000 and threads <= max(len(os.sched_getaffinity(0)), 2) + 2


def test_the_weight_update_outlasts_a_worker():
    example = Path(__file__).parents[3] / "examples/python/weight_update.py"
    lines = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[2].startswith("step 2: peer 'worker 0' at ") and lines[-1] == "step 5: 3 workers have 32 tensors"
