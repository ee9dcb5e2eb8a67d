import multiprocessing
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import udapl

SIZE = 16 << 20


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def pair(transport):
    """Two agents of this process. `peer` is `agent`'s handle to `owner`, and `back` the other way."""
    with udapl.Agent(transports=transport) as agent, udapl.Agent(transports=transport) as owner:
        listener = owner.listen("127.0.0.1:0")
        peer = agent.connect(listener.address)
        yield SimpleNamespace(agent=agent, owner=owner, listener=listener, peer=peer, back=listener.accept())


@pytest.fixture
def agent():
    with udapl.Agent() as agent:
        yield agent


def lend_sevens(pipe):
    with udapl.Agent() as agent:
        loan = agent.register(np.full(SIZE, 7, np.uint8)).lend(writable=True)
        listener = agent.listen("127.0.0.1:0")
        pipe.send((listener.address, loan.descriptor))
        pipe.recv()


@pytest.fixture
def stopped():
    """A read of sevens on tcp that cannot finish, since its peer's process is stopped until `resume`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=lend_sevens, args=(theirs,))
    child.start()
    try:
        address, descriptor = ours.recv()
        with udapl.Agent(transports="tcp") as agent:
            data = np.zeros(SIZE, np.uint8)
            memory, peer = agent.register(data), agent.connect(address)
            batch = udapl.Batch.read(memory, descriptor)
            peer.run(batch)
            data[:] = 0
            os.kill(child.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)

            def resume():
                """Returns once the peer has answered a later batch."""
                os.kill(child.pid, signal.SIGCONT)
                peer.run(udapl.Batch.read(agent.register(bytearray(SIZE)), descriptor))

            yield SimpleNamespace(**locals())
            child.kill()
    finally:
        child.kill()
        child.join()
