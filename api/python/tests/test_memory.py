import array
import ctypes
import gc
import itertools
import mmap
import weakref

import numpy as np
import pytest

import udapl
from udapl import Batch


class Tensor:
    """Has DLPack and no buffer protocol, as PyTorch's tensors do."""

    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(24),
        lambda: array.array("d", [0] * 3),
        lambda: mmap.mmap(-1, 24),
        lambda: (ctypes.c_int32 * 6)(),
        lambda: np.zeros((2, 3, 2), np.float16),
        lambda: np.zeros(3, [("Offset", "i4"), ("O", "f4")]),
        lambda: np.zeros((), "S24"),
        lambda: Tensor(np.zeros((4, 3), np.float32)[1:3]),
        lambda: Tensor(np.zeros((6, 1), np.float32).T),
        lambda: OldTensor(np.zeros(12, np.int16)),
    ],
)
def test_an_object_is_filled_in_place(pair, make):
    data, text = make(), b"abcdefghijklmnopqrstuvwx"
    with pair.agent.register(data) as memory:
        assert (memory.nbytes, memory.readonly) == (24, False)
        pair.peer.run(Batch.read(memory, pair.owner.register(text).lend().descriptor))
    assert memoryview(getattr(data, "values", data)).tobytes() == text


@pytest.mark.parametrize("wrap", [lambda data: data, Tensor])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_dense_array_moves_in_the_order_of_its_memory(pair, wrap, order):
    source, target = np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.zeros((2, 3, 4), np.int16)
    descriptor = pair.owner.register(wrap(source.transpose(order))).lend().descriptor
    pair.peer.run(Batch.read(pair.agent.register(wrap(target.transpose(order))), descriptor))
    assert descriptor.nbytes == 48 and (target == source).all()


@pytest.mark.parametrize("data", [b"", np.zeros((0, 3)), Tensor(np.zeros((3, 0)))])
def test_an_empty_object_registers(agent, data):
    assert agent.register(data).lend().descriptor.nbytes == 0


@pytest.mark.parametrize("data", [b"ab", read_only(np.frombuffer(bytearray(b"ab"), "u1"))])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Tensor(np.frombuffer(data, "u1"))])
def test_read_only_memory_is_only_a_source(pair, data, wrap):
    memory, theirs = pair.agent.register(wrap(data)), bytearray(2)
    descriptor = pair.owner.register(theirs).lend(writable=True).descriptor
    pair.peer.run(Batch.write(memory, descriptor))
    assert memory.readonly and theirs == b"ab"
    for refused in [lambda: Batch.read(memory, descriptor), lambda: memory.lend(writable=True)]:
        with pytest.raises(ValueError, match="read-only"):
            refused()


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (np.zeros(8)[::2], ValueError, "not contiguous"),
        (np.zeros((2, 4))[:, :3].T, ValueError, "not contiguous"),
        (np.broadcast_to(np.zeros(3), (2, 3)), ValueError, "not contiguous"),
        (Tensor(np.zeros((2, 4))[:, :3].T), ValueError, "not contiguous"),
        (Tensor(np.zeros(4)[::-1]), ValueError, "not contiguous"),
        (Tensor(np.zeros(1), device=10), ValueError, "ROCm GPU"),
        (type("OnGpu", (), {"__cuda_array_interface__": {}})(), ValueError, "does not give its memory"),
        (np.array([None]), ValueError, "Python objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), ValueError, "Python objects"),
        (np.zeros(1, "datetime64[s]"), ValueError, "view of it as uint8"),
        (np.from_dlpack(np.zeros(4))[1:], ValueError, "from_dlpack"),
        ("text", TypeError, "neither"),
    ],
)
def test_what_cannot_be_registered_says_why(agent, data, kind, cause):
    with pytest.raises(kind, match=cause):
        agent.register(data)


@pytest.mark.parametrize("wrap", [lambda data: data, Tensor])
def test_an_object_lives_until_its_memory_is_closed(pair, wrap):
    data = np.zeros(8, np.uint8)
    memory, alive = pair.agent.register(wrap(data)), weakref.ref(data)
    batch = Batch.read(memory, pair.owner.register(bytes(8)).lend().descriptor)
    loan = memory.lend()
    del data
    gc.collect()
    pair.peer.run(batch)
    assert alive() is not None
    memory.close()
    assert alive() is None
    with pytest.raises(udapl.InvalidError, match="closed"):
        pair.peer.run(batch)
    with pytest.raises(udapl.StaleError):
        pair.back.run(Batch.read(pair.owner.allocate(8), loan.descriptor))


def test_an_object_cannot_move_while_anything_refers_to_its_memory(agent):
    data = bytearray(8)
    memory = agent.register(data)
    with pytest.raises(BufferError):
        data.clear()
    del memory
    data.clear()


def test_an_allocations_arrays_outlive_it_and_its_agent():
    with udapl.Agent() as agent:
        allocation = agent.allocate(1 << 20)
        halves, plain = allocation.array(np.float16, (2, -1)), np.asarray(allocation)
        other = np.ndarray(1 << 19, np.float16, allocation.buffer)
    del agent, allocation
    gc.collect()
    assert not plain.any()
    halves[:] = 1.5
    del halves, plain
    assert (other == 1.5).all()


def test_an_allocation_gives_its_pages_through_dlpack(agent):
    allocation = agent.allocate(1 << 20)
    for version in None, (1, 0):
        assert ("versioned" in repr(allocation.__dlpack__(max_version=version))) == bool(version)
    with pytest.raises(BufferError, match="no copy"):
        allocation.__dlpack__(copy=True)
    tensor, old = np.from_dlpack(allocation), np.from_dlpack(OldTensor(allocation))
    tensor[:] = 3
    assert (allocation.array() == 3).all()
    agent.close()
    del allocation, tensor
    gc.collect()
    assert (old.shape, old.dtype) == ((1 << 20,), np.uint8) and (old == 3).all()


def test_too_large_an_allocation_is_a_memory_error():
    with udapl.Agent(transports="tcp") as agent, pytest.raises(MemoryError):
        agent.allocate(1 << 50)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: data[2:], lambda data: memoryview(data[2:])])
def test_numpy_cannot_be_forced_to_resize_a_registered_array(agent, wrap):
    data = np.zeros(8)
    with agent.register(wrap(data)), pytest.raises(ValueError, match="cannot resize"):
        data.resize(1 << 20, refcheck=False)
    data.resize(1 << 20, refcheck=False)


@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, lambda data: data[1], np.ctypeslib.as_array, (ctypes.c_char * 8).from_buffer],
    ids=["itself", "part", "numpy", "from_buffer"],
)
def test_ctypes_cannot_resize_an_object_until_its_last_memory_is_closed(agent, wrap):
    data = (ctypes.c_uint8 * 64 * 2)()
    for memory in [agent.register(wrap(data)) for _ in range(2)]:
        with pytest.raises(ValueError, match="cannot be resized"):
            ctypes.resize(data, 1 << 20)
        memory.close()
    ctypes.resize(data, 1 << 20)
