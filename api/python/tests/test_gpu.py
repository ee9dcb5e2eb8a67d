"""A GPU's memory, on a real CUDA driver or the stand-in that `make test-gpu` builds."""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

import udapl
from udapl import Batch, nixl

try:
    DRIVER = ctypes.CDLL("libcuda.so.1")
except OSError:
    pytest.skip("there is no CUDA driver; `make test-gpu` runs these on a stand-in", allow_module_level=True)

HAS_STAND_IN = hasattr(DRIVER, "stand_in_hold")
SIZE = 1 << 20


def call(name, *arguments):
    assert getattr(DRIVER, name)(*arguments) == 0, name


def make(name, *arguments):
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made


def enter_first_gpu():
    device = ctypes.c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", device))


@pytest.fixture(autouse=True, scope="module")
def context():
    enter_first_gpu()


class OnGpu:
    """Bytes that are never freed, reached as a kernel would."""

    def __init__(self, values):
        self.start, self.size = make("cuMemAlloc_v2", c_size_t(values.nbytes)), values.nbytes
        call("cuMemcpy", self.start, c_void_p(values.ctypes.data), c_size_t(self.size))
        call("cuStreamSynchronize", None)

    def values(self):
        seen = np.zeros(self.size, np.uint8)
        call("cuMemcpy", c_void_p(seen.ctypes.data), self.start, c_size_t(self.size))
        return seen


class Array(OnGpu):
    @property
    def __cuda_array_interface__(self):
        return {"data": (self.start.value, False), "shape": (self.size // 8, 4), "typestr": "<f2", "version": 3}


class Tensor(OnGpu):
    """It rewrites NumPy's export of as many bytes."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        capsule = np.zeros(self.size, np.uint8).__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        c_void_p.from_address(tensor).value, ctypes.c_int.from_address(tensor + 8).value = self.start.value, 2
        return capsule


class Stream:
    def __init__(self, is_default=False):
        self.cuda_stream = 0 if is_default else make("cuStreamCreate", 1).value

    @contextlib.contextmanager
    def kernel(self, target, value):
        """Work that fills the target once the block has ended."""
        may_end, handle = threading.Event(), c_void_p(self.cuda_stream)
        wait = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: may_end.wait())
        call("cuLaunchHostFunc", handle, wait, None)
        call("cuMemsetD8Async", target.start, value, c_size_t(target.size), handle)
        try:
            yield
        finally:
            may_end.set()
            call("cuStreamSynchronize", handle)

    def record(self, again=None):
        event = make("cuEventCreate", 0) if again is None else c_void_p(again.cuda_event)
        call("cuEventRecord", event, c_void_p(self.cuda_stream))
        return SimpleNamespace(cuda_event=event.value)


def random_bytes(seed):
    return np.random.default_rng(seed).integers(256, size=SIZE, dtype=np.uint8)


def prepared_write(pair, source):
    """It has run once, so that only a stream can hold it up."""
    target = np.zeros(SIZE, np.uint8)
    memory = pair.agent.register(source)
    batch = Batch.write(memory, pair.owner.register(target).lend(writable=True).descriptor)
    pair.peer.run(batch)
    return memory, batch, target


def check_waits(pair, batch, **earlier):
    with pytest.raises(TimeoutError, match="earlier work on the GPU"):
        pair.peer.run(batch, timeout=0.05, **earlier)
    return pair.peer.start(batch, **earlier)


def test_the_driver_is_loaded_only_for_a_gpus_memory():
    program = """if True:
        import udapl
        agent = udapl.Agent()
        memory = agent.register(bytearray(8))
        agent.connect_to_self().run(udapl.Batch.write(memory, agent.allocate(8).lend(writable=True).descriptor))
        assert memory.device == "cpu" and "libcuda" not in open("/proc/self/maps").read()"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", [Array, Tensor])
def test_layers_move_between_gpus_and_the_host(pair, kind):
    theirs = {"gpu": kind(random_bytes(1)), "host": random_bytes(2)}
    ours = {name: kind(np.zeros(SIZE, np.uint8)) for name in theirs}
    memories, loans = pair.agent.register(ours), pair.owner.register(theirs).lend()
    assert (memories["gpu"].device, memories.nbytes) == ("cuda:0", 2 * SIZE)
    pages = np.arange(SIZE // 4096)
    asyncio.run(pair.peer.run_async(Batch.read(memories, loans.descriptor, pages, pages[::-1], page_size=4096)))
    for seed, name in enumerate(ours, 1):
        assert (ours[name].values().reshape(-1, 4096) == random_bytes(seed).reshape(-1, 4096)[::-1]).all()
    assert pair.agent.counters()["bytes_staged"] == 2 * SIZE


@pytest.mark.parametrize("way", ["default", "no event", "stream", "handle", "pointer", "protocol", "event"])
def test_a_batch_waits_for_earlier_work(pair, way):
    source, stream = Array(random_bytes(1)), Stream(is_default=way in ("default", "no event"))
    _, batch, target = prepared_write(pair, source)
    with stream.kernel(source, 7):
        earlier = {
            "default": {},
            "no event": {"event": 0},
            "stream": {"stream": stream},
            "handle": {"stream": np.uint64(stream.cuda_stream)},
            "pointer": {"stream": c_void_p(stream.cuda_stream)},
            "protocol": {"stream": SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream))},
            "event": {"event": stream.record()},
        }
        transfer = check_waits(pair, batch, **earlier[way])
    transfer.wait()
    assert (target == 7).all()


@pytest.mark.parametrize("library", ["cupy", "other"])
def test_an_arrays_own_stream_is_the_default(pair, monkeypatch, library):
    class Streamed(Array):
        @property
        def __cuda_array_interface__(self):
            return super().__cuda_array_interface__ | {"stream": stream.cuda_stream}

    class CuPyArray(Tensor):
        device = SimpleNamespace(id=0)

    stream = Stream()
    cuda = SimpleNamespace(get_current_stream={0: SimpleNamespace(ptr=stream.cuda_stream)}.get)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CuPyArray, cuda=cuda))
    source = (CuPyArray if library == "cupy" else Streamed)(random_bytes(1))
    _, batch, target = prepared_write(pair, source)
    with stream.kernel(source, 7):
        transfer = check_waits(pair, batch)
    transfer.wait()
    assert (target == 7).all()


def test_an_event_that_is_recorded_again_stands_for_its_earlier_work(pair):
    source, other, stream = Array(random_bytes(1)), Array(random_bytes(2)), Stream()
    _, batch, target = prepared_write(pair, source)
    with contextlib.ExitStack() as later_work:
        with stream.kernel(source, 7):
            event, later = stream.record(), Stream()
            transfer = check_waits(pair, batch, event=event)
            later_work.enter_context(later.kernel(other, 8))
            later.record(again=event)
        transfer.wait()
    assert (target == 7).all()


def test_a_notification_and_a_loan_wait_too(pair):
    source, stream, target = Array(random_bytes(1)), Stream(is_default=True), np.zeros(SIZE, np.uint8)
    with stream.kernel(source, 7), ThreadPoolExecutor() as without_context:
        batch = Batch.read(pair.agent.register(target), pair.owner.register(source).lend().descriptor)
        with pytest.raises(TimeoutError):
            pair.peer.run(batch, timeout=0.1)
        for earlier in [{"stream": stream}, {"event": stream.record()}]:
            with pytest.raises(TimeoutError, match="earlier work on the GPU"):
                without_context.submit(pair.peer.notify, b"too soon", timeout=0.1, **earlier).result()
    pair.peer.run(batch)
    assert (target == 7).all()
    pair.peer.notify(b"ready", event=stream.record())
    assert pair.back.notification() == b"ready"


@pytest.mark.skipif(not HAS_STAND_IN, reason="only the stand-in can hang")
def test_a_lender_exits_though_its_gpu_is_hung():
    program = """if True:
        import os, udapl, test_gpu as it
        it.enter_first_gpu()
        owner = udapl.Agent()
        listener, loan = owner.listen("127.0.0.1:0"), owner.register(it.Array(it.random_bytes(1))).lend()
        it.DRIVER.stand_in_hold(0, True)
        print(listener.address, bytes(loan.descriptor).hex(), flush=True)
        peer = listener.accept()
        while not it.DRIVER.stand_in_queued(0):
            os.sched_yield()
        try:
            peer.close()
        except udapl.BusyError:
            print("busy")"""
    here = os.path.dirname(__file__)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, cwd=here) as lender:
        address, theirs = lender.stdout.readline().split()
        with udapl.Agent() as agent, pytest.raises(udapl.Error):
            agent.connect(address).run(Batch.read(agent.allocate(SIZE), udapl.Descriptor(bytes.fromhex(theirs))))
        assert (lender.stdout.read(), lender.wait()) == ("busy\n", 0)


def test_pytorchs_current_stream_is_the_default(pair, monkeypatch):
    """With no PyTorch that could run here, this has the few parts of one that are used."""

    class Storage:
        def resize_(self, size):
            return size

    class TorchTensor(Tensor):
        is_cuda, device, storage = True, SimpleNamespace(index=0), Storage()

        def is_neg(self):
            return False

        def untyped_storage(self):
            return self.storage

    stream = Stream()
    cuda = SimpleNamespace(current_stream={0: stream}.get, device=contextlib.nullcontext)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=TorchTensor, cuda=cuda))
    source = TorchTensor(random_bytes(1))
    memory, batch, target = prepared_write(pair, source)
    with stream.kernel(source, 7):
        transfer = check_waits(pair, batch)
    transfer.wait()
    assert (target == 7).all()
    with pytest.raises(RuntimeError, match="cannot be resized"):
        source.storage.resize_(0)
    memory.close()
    assert source.storage.resize_(5) == 5


@pytest.mark.skipif(HAS_STAND_IN, reason="PyTorch needs a real GPU")
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_pytorchs_own_tensors(settings):
    pytest.importorskip("torch", reason="PyTorch is too large for CI to install; `pip install torch` runs these")
    program = """if True:
        import torch, udapl
        agent, owner = udapl.Agent(), udapl.Agent()
        listener = owner.listen("127.0.0.1:0")
        peer = agent.connect(listener.address)
        source, target = (torch.zeros(1 << 25, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        batch = udapl.Batch.write(agent.register(source), owner.register(target).lend(writable=True).descriptor)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            source.fill_(3)
            peer.run(batch)
        assert (target == 3).all()"""
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": settings})


def test_bad_arrays_and_streams_say_why(pair):
    array, host = Array(random_bytes(1)), np.zeros(SIZE, np.uint8)
    for change, cause in [
        ({"data": (host.ctypes.data, False)}, "not in the memory of a CUDA GPU"),
        ({"shape": (1 << 40, 4)}, "not all in one GPU's memory"),
        ({"shape": (-1, 4)}, "impossible"),
        ({"strides": (16, 2)}, "not contiguous"),
        ({"strides": (2,)}, "for the shape"),
        ({"data": (0, False)}, "pointer is null"),
        ({"typestr": "|O8"}, "of the type"),
    ]:
        with pytest.raises(ValueError, match=cause):
            pair.agent.register(SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | change))
    _, batch, _ = prepared_write(pair, array)
    for earlier in [{"stream": "current"}, {"stream": True}]:
        with pytest.raises(TypeError, match="must be a CUDA"):
            pair.peer.run(batch, **earlier)
    with pytest.raises(ValueError, match="-1 is not the handle"):
        pair.peer.run(batch, event=-1)


def test_nixl_programs_move_vram(transport, monkeypatch):
    monkeypatch.setenv("UDAPL_TRANSPORTS", transport)
    decode, prefill = nixl.nixl_agent("decode"), nixl.nixl_agent("prefill")
    ours, theirs = OnGpu(np.zeros(SIZE, np.uint8)), OnGpu(random_bytes(1))
    with pytest.raises(nixl.nixlBackendError, match="registered as VRAM"):
        decode.register_memory([(ours.start.value, SIZE, 0, "")], "DRAM")
    decode.register_memory([(ours.start.value, SIZE, 0, "")], "VRAM")
    registered = prefill.register_memory([(theirs.start.value, SIZE, 0, "")], "VRAM")
    decode.add_remote_agent(prefill.get_agent_metadata())
    with pytest.raises(nixl.nixlNotFoundError):
        decode.prep_xfer_dlist("prefill", [(theirs.start.value, SIZE, 0)], "DRAM")

    local = decode.prep_xfer_dlist("", [(ours.start.value + at, 4096, 0) for at in range(0, SIZE, 4096)], "VRAM")
    runs = np.array([[theirs.start.value, 4096, 0, 4096, SIZE // 4096]], np.uint64)
    remote, pages = decode.prep_xfer_dlist("prefill", runs, "VRAM"), list(range(SIZE // 4096))
    handle = decode.make_prepped_xfer("READ", local, pages, remote, pages[::-1], b"read")
    decode.transfer(handle)
    while decode.check_xfer_state(handle) != "DONE":
        os.sched_yield()
    assert (ours.values().reshape(-1, 4096) == random_bytes(1).reshape(-1, 4096)[::-1]).all()
    prefill.deregister_memory(registered)
