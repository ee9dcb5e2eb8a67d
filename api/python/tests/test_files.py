"""A file that the program has mapped can lose its pages while they are registered."""

import mmap
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import udapl
from udapl import Batch

SIZE, START = 1 << 20, 4104


def tensor(file):
    torch = pytest.importorskip("torch", reason="PyTorch is too large for CI to install; `pip install torch` runs this")
    return torch.from_file(file.name, shared=False, size=START + SIZE, dtype=torch.uint8)[START:]


def nameless(file):
    os.unlink(file.name)
    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8, offset=START)


MAPPINGS = {
    "mmap": lambda file: memoryview(mmap.mmap(file.fileno(), 0))[START:],
    "memmap": lambda file: np.memmap(file, offset=START),
    "private": lambda file: np.memmap(file, mode="c", offset=START),
    "nameless": nameless,
    "tensor": tensor,
}


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(START + SIZE)
        yield file


@pytest.mark.parametrize("make", MAPPINGS.values(), ids=MAPPINGS)
@pytest.mark.parametrize("kind", [Batch.read, Batch.write])
@pytest.mark.parametrize("length", [1024, SIZE // 2])
def test_a_truncated_file_fails_a_peers_batch_and_its_owner_lives(pair, file, make, kind, length):
    data, sevens = make(file), pair.agent.register(np.full(SIZE, 7, np.uint8))
    descriptor = pair.owner.register(data).lend(writable=True).descriptor
    pair.peer.run(Batch.write(sevens, descriptor))
    assert (np.asarray(data) == 7).all()
    file.truncate(SIZE // 4)
    with pytest.raises(udapl.Error, match="truncated"):
        pair.peer.run(kind(sevens, descriptor, 0, SIZE // 2, length))
    assert (np.asarray(data)[: SIZE // 4 - START] == 7).all()
    pair.peer.run(Batch.write(sevens, pair.owner.allocate(SIZE).lend(writable=True).descriptor))


def test_a_file_that_keeps_part_of_its_last_page_is_truncated_too(pair, file):
    descriptor = pair.owner.register(np.memmap(file)).lend().descriptor
    file.truncate(START + SIZE - 1)
    with pytest.raises(udapl.Error, match=f"truncated to {START + SIZE - 1} bytes"):
        pair.peer.run(Batch.read(pair.agent.allocate(START + SIZE), descriptor))


TOUCH_A_LOST_PAGE = """
import resource, sys, numpy, udapl
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
data, agent, owner = numpy.memmap(sys.argv[1], mode=sys.argv[2]), udapl.Agent(), udapl.Agent()
listener, loan = owner.listen("127.0.0.1:0"), owner.register(data).lend()
open(sys.argv[1], "w").close()
try:
    agent.connect(listener.address).run(udapl.Batch.read(agent.allocate(8), loan.descriptor, 0, 0, 8))
except udapl.Error:
    print("failed", flush=True)
print(data[0])
"""


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_the_program_never_reads_zeros_in_place_of_a_lost_page(file, mode):
    child = subprocess.run([sys.executable, "-c", TOUCH_A_LOST_PAGE, file.name, mode], capture_output=True, text=True)
    assert (child.stdout, child.returncode) == ("failed\n", -signal.SIGBUS)
