"""What `udapl.nixl` promises beyond NIXL: its safety, its failures and its launcher."""

import ctypes
import gc
import json
import logging
import mmap
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from udapl import nixl

EXAMPLE = Path(__file__).parents[3] / "examples/python/nixl_program.py"
SIZE = 16 << 20
MAP_NORESERVE = 0x4000


def wait_for(condition):
    """The test's own timeout ends it."""
    while not (found := condition()):
        os.sched_yield()
    return found


class Side:
    """An agent with one pool, whose ranges are given as pairs of an offset and a length."""

    def __init__(self, name, fill=0, size=SIZE, regions=None, **settings):
        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(**settings))
        self.name, self.pool = name, np.full(size, fill, np.uint8)
        self.base = self.pool.ctypes.data
        self.agent.register_memory(self.regions(*regions or [(0, size)]))

    def __del__(self):
        # The agent goes first, and takes the pool back from its peers.
        self.agent = None

    def regions(self, *ranges):
        return self.agent.get_reg_descs([(self.base + start, length, 0, "") for start, length in ranges], "DRAM")

    def load(self, other):
        self.agent.add_remote_agent(other.agent.get_agent_metadata())

    def request(self, operation, other, local=((0, SIZE),), remote=None, message=b""):
        ours, theirs = (
            self.agent.get_xfer_descs([(side.base + start, length, 0) for start, length in ranges], "DRAM")
            for side, ranges in ((self, local), (other, remote or local))
        )
        return self.agent.initialize_xfer(operation, ours, theirs, other.name, message)

    def finish(self, handle):
        wait_for(lambda: self.agent.check_xfer_state(handle) == "DONE")

    def run(self, *arguments, **keywords):
        handle = self.request(*arguments, **keywords)
        self.agent.transfer(handle)
        self.finish(handle)


@pytest.fixture
def sides(transport, monkeypatch):
    monkeypatch.setenv("UDAPL_TRANSPORTS", transport)
    ours, owner = Side("ours", 1), Side("owner", 7)
    ours.load(owner)
    return ours, owner


def own_sevens(pipe):
    owner = Side("owner", 7)
    pipe.send((owner.agent.get_agent_metadata(), owner.base))
    while pipe.recv():
        pipe.send((owner.pool.copy(), owner.agent.get_new_notifs()))


@pytest.fixture
def start_owner():
    children, context = [], multiprocessing.get_context("spawn")

    def start():
        ours, theirs = context.Pipe()
        child = context.Process(target=own_sevens, args=(theirs,))
        child.start()
        children.append(child)
        metadata, base = ours.recv()

        def stop():
            os.kill(child.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)

        def look():
            ours.send(True)
            return ours.recv()

        def kill():
            child.kill()
            child.join()

        def resume():
            os.kill(child.pid, signal.SIGCONT)

        return SimpleNamespace(
            name="owner", metadata=metadata, base=base, stop=stop, resume=resume, look=look, kill=kill
        )

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def stalled(start_owner, monkeypatch):
    """An owner on tcp whose process is stopped."""
    monkeypatch.setenv("UDAPL_TRANSPORTS", "tcp")
    owner, ours = start_owner(), Side("ours")
    ours.agent.add_remote_agent(owner.metadata)
    ours.run("READ", owner)
    ours.pool[:] = 1
    owner.stop()
    return ours, owner


def is_released(handle):
    try:
        handle.release()
    except nixl.nixlRepostActiveError:
        return False
    return True


def test_the_log_and_the_agent_say_which_path_is_in_use(sides, transport, caplog, monkeypatch):
    ours, owner = sides
    monkeypatch.setattr(logging.getLogger("nixl"), "propagate", True)
    owner.load(ours)
    assert f"agent owner reaches ours by {transport}" in caplog.text
    ours.run("READ", owner)
    assert any(line.startswith(transport) and f"{SIZE} bytes" in line for line in ours.agent.udapl_paths("owner"))


def test_metadata_with_another_secret_gets_nowhere(sides):
    _, owner = sides
    first, fields, regions = owner.agent.get_agent_metadata().split(b"\n", 2)
    stranger = Side("stranger")
    stranger.agent.add_remote_agent(
        b"\n".join([first, json.dumps({**json.loads(fields), "secret": "00"}).encode(), regions])
    )
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        stranger.run("WRITE", owner, message=b"in")
    assert (owner.pool == 7).all() and owner.agent.get_new_notifs() == {}


def test_damaged_metadata_is_refused(sides):
    ours, owner = sides
    metadata = owner.agent.get_agent_metadata()
    for length in range(len(metadata)):
        with pytest.raises(nixl.nixlMismatchError):
            ours.agent.add_remote_agent(metadata[:length])


def test_deregistered_memory_is_refused_to_a_peer_that_has_used_it(sides):
    ours, owner = sides
    handle = ours.request("WRITE", owner, [(0, 4096)], message=b"written")
    ours.run("READ", owner, [(8192, 4096)])
    owner.agent.deregister_memory(owner.regions((0, SIZE)))
    with pytest.raises(nixl.nixlBackendError, match="deregistered"):
        ours.agent.transfer(handle)
        ours.finish(handle)
    wait_for(lambda: is_released(handle))
    assert (owner.pool == 7).all() and owner.agent.get_new_notifs() == {}
    assert ours.agent.check_remote_metadata("owner")


def test_a_newer_snapshot_drops_what_has_gone_and_an_older_one_brings_nothing_back(sides):
    ours, owner = sides
    older, whole = owner.agent.get_agent_metadata(), owner.regions((0, SIZE))
    owner.agent.deregister_memory(whole)
    ours.load(owner)
    ours.agent.add_remote_agent(older)
    assert not ours.agent.check_remote_metadata("owner", whole.trim())
    owner.agent.register_memory(whole)
    ours.agent.add_remote_agent(owner.agent.get_partial_agent_metadata(whole))
    ours.run("READ", owner)
    assert (ours.pool == 7).all()


@pytest.mark.parametrize("inner", [(0, SIZE), (4096, 4096)], ids=["duplicate", "part"])
def test_memory_stays_reachable_until_its_last_registration_ends(sides, inner):
    ours, owner = sides
    owner.agent.register_memory(owner.regions(inner))
    ours.load(owner)
    owner.agent.deregister_memory(owner.regions(inner))
    ours.run("READ", owner, [(4096, 4096)])
    assert (ours.pool[4096:8192] == 7).all()
    owner.agent.deregister_memory(owner.regions((0, SIZE)))
    with pytest.raises(nixl.nixlBackendError):
        ours.run("WRITE", owner, [(0, 4096)], [(4096, 4096)])
    assert (owner.pool == 7).all()


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_of_targets_that_overlap_the_last_counts(sides, operation):
    ours, owner = sides
    (source, target), rng = ((owner, ours) if operation == "READ" else (ours, owner)), random.Random(1)
    source.pool[:4096] = np.frombuffer(rng.randbytes(4096), np.uint8)
    for _ in range(100):
        copies = [(rng.randrange(4000), rng.randrange(200), rng.randrange(60)) for _ in range(rng.randint(2, 12))]
        expected = target.pool[:300].copy()
        for start, to, length in copies:
            expected[to : to + length] = source.pool[start : start + length]
        sources, targets = ([(copy[column], copy[2]) for copy in copies] for column in (0, 1))
        ours.run(operation, owner, *((targets, sources) if operation == "READ" else (sources, targets)))
        assert (target.pool[:300] == expected).all()


def test_a_strided_list_is_not_expanded():
    # Its pages are never touched, so it takes no memory.
    size = 1 << 34
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE) as pages:
        base, agent = ctypes.addressof(ctypes.c_char.from_buffer(pages)), nixl.nixl_agent("alone")
        regions = agent.register_memory([(base, size, 0, "")], "DRAM")
        runs = np.array([[base, 1, 0, 2, size // 2]], np.uint64)
        local, remote = (agent.prep_xfer_dlist(name, runs, "DRAM") for name in ("", "alone"))
        pages[size - 2] = 9
        handle = agent.make_prepped_xfer("READ", local, [3], remote, np.array([size // 2 - 1]))
        agent.transfer(handle)
        wait_for(lambda: agent.check_xfer_state(handle) == "DONE")
        agent.deregister_memory(regions)
        assert pages[6] == 9


def test_notifications_that_nobody_takes_hold_up_no_transfer(sides):
    ours, owner = sides
    handle, messages = ours.request("READ", owner, [(0, 8)]), [b"%d" % number for number in range(10_000)]
    for message in messages:
        ours.agent.transfer(handle, message)
        ours.finish(handle)
    ours.agent.send_notif("owner", "x" * (1 << 20))
    wait_for(lambda: len(owner.agent.update_notifs().get("ours", ())) > len(messages))
    assert owner.agent.notifs == {"ours": [*messages, b"x" * (1 << 20)]}


def test_a_burst_of_notifications_waits_for_a_peer_that_is_behind(stalled):
    ours, owner = stalled
    messages = [bytes([number]) * (1 << 20) for number in range(100)]
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [ours.agent.send_notif("owner", message) for message in messages])
        with pytest.raises(futures.TimeoutError):
            sending.result(0.5)
        owner.resume()
        sending.result()
    arrived = []
    wait_for(lambda: arrived.extend(owner.look()[1].get("ours", ())) or len(arrived) == len(messages))
    assert arrived == messages


def test_removing_and_adding_an_agent_keeps_its_connection(sides):
    ours, owner = sides
    for _ in range(3):
        ours.run("READ", owner, [(0, 100)])
        ours.agent.remove_remote_agent("owner")
        ours.load(owner)
    assert any("300 bytes" in line for line in ours.agent.udapl_paths("owner"))


def test_threads_share_an_agent(sides):
    ours, owner = sides

    def work(number):
        scratch = np.zeros(4096, np.uint8)
        for _ in range(50):
            regions = ours.agent.register_memory([(scratch.ctypes.data, scratch.nbytes, 0, "")], "DRAM")
            ours.load(owner)
            ours.run("READ", owner, [(number << 20, 1 << 20)], message=b"read")
            ours.agent.deregister_memory(regions)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    wait_for(lambda: len(owner.agent.update_notifs().get("ours", ())) == 200)
    assert (ours.pool[: 4 << 20] == 7).all()


@pytest.mark.parametrize("end", ["release", "drop", "deregister"])
def test_a_read_that_has_been_ended_changes_nothing_when_its_peer_resumes(stalled, end):
    ours, owner = stalled
    handle = ours.request("READ", owner, message=b"late")
    assert ours.agent.transfer(handle) == "PROC"
    with pytest.raises(nixl.nixlRepostActiveError):
        ours.agent.transfer(handle)
    if end == "release":
        ours.agent.release_xfer_handle(handle)
    elif end == "drop":
        del handle
        gc.collect()
    else:
        ours.agent.deregister_memory(ours.regions((0, SIZE)))
        with pytest.raises(nixl.nixlCancelledError):
            ours.agent.check_xfer_state(handle)
        ours.agent.register_memory(ours.regions((0, SIZE)))
    owner.resume()
    ours.run("READ", owner, [(SIZE - 1, 1)])
    assert (ours.pool[:-1] == 1).all() and owner.look()[1] == {}


@pytest.mark.parametrize("fate", ["resume", "kill"])
def test_a_write_cannot_be_released_while_it_may_still_land(stalled, fate):
    ours, owner = stalled
    handle = ours.request("WRITE", owner, [(0, 4096)])
    assert ours.agent.transfer(handle) == "PROC"
    assert not is_released(handle) and not is_released(handle)
    getattr(owner, fate)()
    wait_for(lambda: is_released(handle))
    if fate == "resume":
        before, notifications = owner.look()
        ours.run("READ", owner, [(8192, 1)])
        assert (owner.look()[0] == before).all() and notifications == {}


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
def test_a_killed_peer_is_a_disconnect_and_its_successor_can_be_loaded(start_owner, transport, monkeypatch, operation):
    monkeypatch.setenv("UDAPL_TRANSPORTS", transport)
    owner, ours = start_owner(), Side("ours")
    ours.agent.add_remote_agent(owner.metadata)
    ours.run("READ", owner)
    handle, unposted = ours.request(operation, owner), ours.request(operation, owner)
    owner.kill()
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        ours.agent.transfer(handle)
        ours.finish(handle)
    assert not ours.agent.check_remote_metadata("owner")
    wait_for(lambda: is_released(handle))

    ours.agent.add_remote_agent(owner.metadata)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        ours.agent.send_notif("owner", b"anyone?")

    successor, ours.pool[:] = start_owner(), 0
    ours.agent.add_remote_agent(successor.metadata)
    with pytest.raises(nixl.nixlNotFoundError):
        ours.agent.transfer(unposted)
    ours.run("READ", successor)
    assert (ours.pool == 7).all()


def test_a_stopped_peer_is_a_disconnect_in_the_end_and_can_be_loaded_again(monkeypatch, request):
    monkeypatch.setenv("UDAPL_DEAD_PEER_MS", "1500")
    ours, owner = request.getfixturevalue("stalled")
    handle = ours.request("WRITE", owner)
    ours.agent.transfer(handle)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        while ours.agent.check_xfer_state(handle):
            time.sleep(0.01)
    assert not ours.agent.check_remote_metadata("owner") and not is_released(handle)
    owner.resume()
    wait_for(lambda: is_released(handle))
    ours.agent.add_remote_agent(owner.metadata)
    ours.pool[:] = 2
    ours.run("WRITE", owner)
    assert (owner.look()[0] == 2).all()


def test_what_is_not_offered_or_makes_no_sense_says_why(sides):
    ours, owner = sides
    agent, released = ours.agent, ours.request("READ", owner)
    released.release()
    storage = nixl.nixl_agent_config(backends=["POSIX"])
    for kind, words, call in [
        (nixl.nixlNotSupportedError, "storage", lambda: agent.create_backend("GDS")),
        (nixl.nixlNotSupportedError, "storage", lambda: nixl.nixl_agent("files", storage)),
        (nixl.nixlBackendError, "CUDA", lambda: agent.register_memory([(ours.base, 8, 0, "")], "VRAM")),
        (nixl.nixlNotFoundError, "FILE_SEG", lambda: agent.register_memory([(0, 8, 3, "")], "FILE")),
        (nixl.nixlBackendError, "not all the host's memory", lambda: agent.register_memory([(4096, 8, 0, "")], "DRAM")),
        (
            nixl.nixlBackendError,
            "not all the host's memory",
            lambda: agent.register_memory([(ours.base, 2**64 - 1, 0, "")], "DRAM"),
        ),
        (nixl.nixlInvalidParamError, "released", lambda: agent.transfer(released)),
        (nixl.nixlInvalidParamError, "limit", lambda: agent.send_notif("owner", bytes((1 << 20) + 1))),
        (nixl.nixlInvalidParamError, "etcd", lambda: agent.send_local_metadata()),
        (nixl.nixlNotAllowedError, "remove_remote_agent", lambda: ours.load(Side("owner", size=1))),
        (IndexError, "none at 1", lambda: ours.regions((0, 1))[1]),
    ]:
        with pytest.raises(kind, match=words):
            call()


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def test_agents_swap_metadata_by_port_only_with_those_that_are_admitted(monkeypatch):
    port = free_port()
    ours, owner = Side("ours"), Side("owner", 7, enable_listen_thread=True, listen_port=port)
    with monkeypatch.context() as patch, pytest.raises(nixl.nixlNotAllowedError):
        patch.setenv("UDAPL_SECRET", "not the listener's")
        ours.agent.fetch_remote_metadata("owner", "127.0.0.1", port)
    ours.agent.fetch_remote_metadata("owner", "127.0.0.1", port)
    ours.run("READ", owner)
    ours.agent.send_local_metadata("127.0.0.1", port)
    assert (ours.pool == 7).all() and owner.agent.check_remote_metadata("ours")
    ours.agent.invalidate_local_metadata("127.0.0.1", port)
    assert not owner.agent.check_remote_metadata("ours")


def launch(*command, **settings):
    command = [sys.executable, "-m", "udapl.nixl", *command]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **settings}, timeout=60)


def test_the_launcher_reaches_grandchildren_and_comes_before_another_nixl(tmp_path):
    (tmp_path / "nixl.py").write_text("raise ImportError('the other')")
    code = "from nixl._api import nixl_agent; import nixl._bindings; print(nixl_agent is nixl.nixl_agent, nixl)"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert launch("sh", "-c", '"$0" -c "$1"', sys.executable, code, PYTHONPATH=path).stdout.startswith(
        "True <module 'udapl.nixl'"
    )


def test_the_launcher_becomes_its_command():
    assert launch("sh", "-c", "exit 5").returncode == 5
    assert launch("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert (launch().returncode, launch("--help").returncode, launch("/no/such/command").returncode) == (2, 0, 127)


def test_a_notification_that_is_sent_just_before_the_exit_arrives(sides):
    _, owner = sides
    code = f"""import nixl
agent = nixl.nixl_agent("brief")
agent.send_notif(agent.add_remote_agent({owner.agent.get_agent_metadata()}), "z" * 999_999)"""
    done = launch(sys.executable, "-c", code)
    assert done.returncode == 0, done.stderr
    assert wait_for(owner.agent.get_new_notifs) == {"brief": [b"z" * 999_999]}


def test_the_example():
    command = [sys.executable, "-m", "udapl.nixl", sys.executable, EXAMPLE]
    port = str(free_port())
    with subprocess.Popen([*command, "--listen", port], stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert owner.stdout.readline() == "listening\n"
            done = launch(sys.executable, EXAMPLE, "--connect", "127.0.0.1", port)
            assert re.match("the pages arrived right\nshm: .*, 2097152 bytes", done.stdout), done.stderr
            assert owner.stdout.read() == "the pages came back right\n" and owner.wait() == 0
        finally:
            owner.kill()
