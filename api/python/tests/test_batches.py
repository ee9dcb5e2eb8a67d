import array
import pickle

import numpy as np
import pytest

import udapl
from udapl import Batch


@pytest.mark.parametrize("is_allocated", [False, True])
def test_scattered_pages_are_read_and_written(pair, transport, is_allocated):
    random = np.random.default_rng(1)
    source = random.integers(0, 256, (512, 4096), np.uint8)
    if is_allocated:
        lent = pair.owner.allocate(source.nbytes)
        theirs = lent.array(shape=source.shape)
        theirs[:] = source
    else:
        theirs = source.copy()
        lent = pair.owner.register(theirs)
    descriptor, ours = lent.lend(writable=True).descriptor, np.zeros_like(source)
    memory, local, remote = pair.agent.register(ours), random.permutation(512)[:200], random.permutation(512)[:200]

    pair.peer.run(Batch.read(memory, descriptor, local, remote, page_size=4096), notify=b"read")
    assert pair.back.notification() == b"read"
    assert np.array_equal(ours[local], source[remote]) and not np.delete(ours, local, 0).any()

    ours ^= 255
    pair.peer.run(Batch.write(memory, descriptor, local, remote, page_size=4096))
    source[remote] ^= 255
    assert np.array_equal(theirs, source)
    assert [(path.transport, path.nbytes) for path in pair.peer.paths()] == [(transport, 2 * 200 * 4096)]


COLUMNS = [
    *(np.array([4, 0, 2], dtype) for dtype in "bBhHiIlLqQ"),
    np.array([2, 9, 0, 9, 4])[::-2],
    [4, np.int32(0), 2],
    (4, 0, 2),
    array.array("H", [4, 0, 2]),
]


def test_offsets_come_in_any_kind_of_list(pair):
    descriptor = pair.owner.register(b"abcdef").lend().descriptor
    for remote in [*COLUMNS, iter([4, 0, 2])]:
        data = bytearray(6)
        pair.peer.run(Batch.read(pair.agent.register(data), descriptor, range(0, 6, 2), remote, np.int64(2)))
        assert data == b"efabcd"


def test_a_batch_defaults_to_the_whole_loan_and_may_be_empty(pair):
    data, descriptor = bytearray(b"....."), pair.owner.register(b"abcdef").lend(2, 3).descriptor
    memory = pair.agent.register(data)
    pair.peer.run(Batch.read(memory, descriptor, np.array([]), [], 1), notify=b"")
    assert (data, pair.back.notification()) == (b".....", b"")
    pair.peer.run(Batch.read(memory, descriptor, 1))
    assert data == b".cde."


def test_a_million_spans(pair):
    count = 1 << 20
    theirs, ours = np.arange(count, dtype=np.uint32), np.zeros(count, np.uint32)
    remote = np.arange(count).reshape(-1, 64)[::-1].ravel()
    descriptor = pair.owner.register(theirs).lend().descriptor
    pair.peer.run(Batch.read(pair.agent.register(ours), descriptor, np.arange(count), remote, page_size=4))
    assert np.array_equal(ours, remote)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        (dict(local=[0, 8], length=1), ValueError, "span 1.*this side's memory"),
        (dict(remote=[5, 2], length=1), ValueError, "targets overlap.*`local`"),
        (dict(remote=1), ValueError, "the peer's loan"),
        (dict(local=np.array([0, -1], np.int8), length=1), ValueError, "local is negative for span 1"),
        (dict(length=-1), ValueError, "length is negative"),
        (dict(remote=[1 << 70]), ValueError, "too large"),
        (dict(remote=[1 << 62], page_size=4), ValueError, "too large"),
        (dict(local=[0], remote=[0, 1], length=1), ValueError, "local has 1, remote has 2"),
        (dict(local=np.zeros((2, 2), int)), ValueError, "2 dimensions"),
        (dict(local=np.zeros(2)), TypeError, "float64"),
        (dict(local=np.zeros(2, bool)), TypeError, "bool"),
        (dict(local=np.zeros(2, np.dtype(int).newbyteorder())), TypeError, "byte order"),
        (dict(local={0, 1}), TypeError, "not 'set'"),
        (dict(local=0.5), TypeError, "local must be an integer"),
        (dict(local=iter(int, 1), length=0), ValueError, "at most 1048576"),
        (dict(page_size=0), ValueError, "page_size"),
    ],
)
def test_bad_spans_are_named(agent, arguments, kind, cause):
    memory = agent.register(bytearray(8))
    with pytest.raises(kind, match=cause):
        Batch.read(memory, memory.lend().descriptor, **arguments)


def test_a_loan_lasts_until_it_is_closed_and_then_its_batch_fails_alone(pair):
    memory, data = pair.owner.register(b"abc"), bytearray(3)
    lasting, ours = memory.lend().descriptor, pair.agent.register(data)
    with memory.lend() as loan:
        stale = Batch.read(ours, loan.descriptor)
        pair.peer.run(stale)
    del memory, loan
    with pytest.raises(udapl.StaleError):
        pair.peer.run(stale)
    data[:] = b"..."
    pair.peer.run(Batch.read(ours, lasting))
    assert data == b"abc"


def test_started_batches_finish_though_nothing_refers_to_them(pair):
    data, descriptor = bytearray(100), pair.owner.register(bytes(range(100))).lend().descriptor
    for index in range(100):
        pair.peer.start(Batch.read(pair.agent.register(data), descriptor, index, index, 1), notify=bytes([index]))
    assert sorted(pair.back.notification() for _ in range(100)) == [bytes([index]) for index in range(100)]
    assert data == bytes(range(100))


def test_descriptors_pickle_and_other_objects_say_that_they_cannot(agent):
    loan = agent.register(bytes(9)).lend()
    descriptor = loan.descriptor
    assert {pickle.loads(pickle.dumps(descriptor)), udapl.Descriptor(bytes(descriptor))} == {descriptor}
    assert descriptor.nbytes == 9
    with pytest.raises(ValueError, match="no descriptor"):
        udapl.Descriptor(b"nonsense")
    with pytest.raises(TypeError, match="send a Descriptor"):
        pickle.dumps(loan)
