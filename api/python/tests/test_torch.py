"""PyTorch moves a tensor's storage, whatever holds the tensor."""

import gc
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import udapl
from udapl import Batch

torch = pytest.importorskip("torch", reason="PyTorch is too large for CI to install; `pip install torch` runs these")
pytestmark = pytest.mark.parametrize("transport", ["shm"])
# Large enough that freeing it unmaps it.
COUNT = 1 << 24
VIEWS = {"itself": lambda it: it, "bytes": lambda it: it.view(torch.uint8), "numpy": lambda it: it.numpy()[:]}


def read(pair, descriptor):
    copy = np.zeros(COUNT, np.float32)
    pair.peer.run(Batch.read(pair.agent.register(copy), descriptor))
    return copy


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(before)


def send(tensor):
    """Does what passing it to another process does."""
    return ForkingPickler.loads(ForkingPickler.dumps(tensor))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("move", [lambda it: it.share_memory_(), send], ids=["share_memory_", "send"])
def test_moving_a_tensor_first_ends_its_loans(pair, strategy, view, move, caplog):
    tensor = torch.ones(COUNT)
    descriptor = pair.owner.register(view(tensor)).lend().descriptor
    assert read(pair, descriptor).all()
    assert move(tensor).all() and tensor.is_shared() and "before registering" in caplog.text
    with pytest.raises(udapl.StaleError):
        read(pair, descriptor)


def test_moving_a_tensor_first_stops_a_batch_that_nothing_refers_to(stopped, transport):
    tensor = torch.zeros(stopped.descriptor.nbytes, dtype=torch.uint8)
    transfer = stopped.peer.start(Batch.read(stopped.agent.register(tensor), stopped.descriptor))
    tensor.share_memory_()
    assert transfer.done()


def test_a_tensor_whose_bytes_have_the_other_sign_is_refused(pair):
    with pytest.raises(udapl.InvalidError, match="resolve_neg"):
        pair.owner.register(torch.tensor([1 + 2j]).conj().imag)


def test_a_parameter_is_filled_in_place_whatever_its_memory_format(pair):
    source, target = (torch.nn.Conv2d(3, 4, 5).to(memory_format=torch.channels_last).weight for _ in range(2))
    pair.peer.run(Batch.read(pair.agent.register(target), pair.owner.register(source).lend().descriptor))
    assert target.requires_grad and not target.is_contiguous() and torch.equal(source, target)


def test_a_tensor_can_be_made_of_an_allocation(pair):
    allocation = pair.owner.allocate(4 * COUNT)
    torch.from_dlpack(allocation).view(torch.float32).fill_(1)
    assert (read(pair, allocation.lend().descriptor) == 1).all()


def test_a_tensor_that_is_shared_already_stays_lent(pair, strategy):
    tensor = torch.zeros(COUNT).share_memory_()
    descriptor = pair.owner.register(tensor).lend().descriptor
    send(tensor).fill_(1)
    assert read(pair, descriptor).all()


@pytest.mark.parametrize("resize", [lambda it: it.resize_(2 * COUNT), lambda it: it.untyped_storage().resize_(0)])
def test_a_tensor_cannot_be_resized(pair, resize):
    tensor = torch.ones(COUNT)
    descriptor = pair.owner.register(tensor).lend().descriptor
    with pytest.raises(RuntimeError, match="not resizable"):
        resize(tensor)
    assert read(pair, descriptor).all()


@pytest.mark.parametrize("replace", [lambda it: it.set_(), lambda it: setattr(it, "data", torch.zeros(1))])
def test_a_storage_outlives_its_tensors_use_of_it_until_the_memory_is_closed(pair, replace):
    tensor = torch.ones(COUNT)
    memory, storage = pair.owner.register(tensor), weakref.ref(tensor.untyped_storage())
    descriptor = memory.lend().descriptor
    replace(tensor)
    gc.collect()
    assert read(pair, descriptor).all()
    memory.close()
    assert storage() is None
