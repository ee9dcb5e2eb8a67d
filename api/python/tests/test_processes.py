import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

import udapl

ROOT = pathlib.Path(__file__).parents[3]
CONNECTED = """
import udapl
agent, owner = udapl.Agent(), udapl.Agent()
listener = owner.listen("127.0.0.1:0")
peer, back = agent.connect(listener.address), listener.accept()
"""


def python(*arguments, transport="shm"):
    environment = {**os.environ, "UDAPL_TRANSPORTS": transport}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=100)


def test_the_example(transport):
    done = python(ROOT / "examples/python/kv_cache.py", "--pages", "100", transport=transport)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"arrived right by {transport}" in done.stdout and "got 5 notifications" in done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_programs(page):
    programs = [part.partition("```")[0] for part in (ROOT / page).read_text().split("```python\n")[1:]]
    done = python("-c", "\n".join(programs))
    assert programs and (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_the_interpreter_exits_with_transfers_in_flight(transport, ending):
    program = """
    import asyncio, threading
    batch = udapl.Batch.read(agent.register(bytearray(1 << 25)), owner.allocate(1 << 25).lend().descriptor)
    def repeat(wait):
        while True:
            wait()
    waits = [lambda: peer.run(batch), lambda: asyncio.run(peer.run_async(batch)), lambda: back.notification()[0]]
    for wait in [*waits, listener.accept, lambda: agent.allocate(1 << 20).lend().close()]:
        threading.Thread(target=repeat, args=(wait,), daemon=True).start()
    for _ in range(1000):
        peer.start(batch)
    """
    done = python("-X", "dev", "-c", CONNECTED + textwrap.dedent(program) + ending, transport=transport)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_interpreter_exits_with_a_task_left_in_a_closed_loop():
    program = """
    import asyncio
    async def wait():
        await peer.notification_async()
    loop = asyncio.new_event_loop()
    task = loop.create_task(wait())
    loop.call_soon(loop.stop)
    loop.run_forever()
    loop.close()
    """
    done = python("-c", CONNECTED + textwrap.dedent(program))
    assert done.returncode == 0 and "panic" not in done.stderr.lower(), done.stderr


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("peer.paths() and peer.send(b'late')", "udapl.Error"),
        ("other.get_new_notifs() or other.send_notif('nobody', b'late')", "nixl.nixlNotFoundError"),
    ],
)
def test_a_finalizer_at_exit_gets_the_error_that_it_would_earlier(call, error):
    program = f"""
    import os
    os.environ["NIXL_LOG_LEVEL"] = "WARN"
    from udapl import nixl
    other = nixl.nixl_agent("other")
    class Holder:
        def __del__(self):
            try:
                {call}
            except {error}:
                os.write(1, b"caught")
    holder = Holder()
    """
    done = python("-c", CONNECTED + textwrap.dedent(program))
    assert (done.returncode, done.stdout, done.stderr) == (0, "caught", "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_uses_an_agent_of_its_own(tmp_path, transport, method):
    program = f"""
    import multiprocessing, udapl
    def fill(address, descriptor):
        with udapl.Agent() as agent:
            agent.connect(address).run(udapl.Batch.write(agent.register(b"abc"), descriptor))
    if __name__ == "__main__":
        agent = udapl.Agent()
        listener, memory = agent.listen("127.0.0.1:0"), agent.allocate(3)
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            pool.apply(fill, (listener.address, memory.lend(writable=True).descriptor))
        print(bytes(memory.buffer))
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    done = python("-W", "ignore", tmp_path / "program.py", transport=transport)
    assert (done.returncode, done.stdout, done.stderr) == (0, "b'abc'\n", "")


def test_a_forked_child_cannot_use_or_harm_its_parents_objects(transport):
    program = """
    import os
    theirs, data = owner.allocate(1 << 20), bytearray(1 << 20)
    unlent = owner.allocate(1 << 20)
    theirs.array()[:] = unlent.array()[:] = 7
    loan, memory = theirs.lend(), agent.register(data)
    batch = udapl.Batch.read(memory, loan.descriptor)
    peer.run(batch)
    if os.fork() == 0:
        with agent, owner, peer, listener, loan, memory, theirs, unlent:
            try:
                peer.run(batch)
            except ValueError as error:
                print(error)
        raise SystemExit
    print(os.wait()[1])
    data[:] = bytes(1 << 20)
    peer.run(batch)
    agent.connect(listener.address)
    print(set(data), set(unlent.buffer))
    """
    done = python("-W", "ignore", "-c", CONNECTED + textwrap.dedent(program), transport=transport)
    assert (done.stdout, done.stderr) == ("a forked child must make an agent of its own\n0\n{7} {7}\n", "")


def test_an_insecure_agent_takes_no_secret():
    with pytest.raises(udapl.InvalidError, match="insecure"):
        udapl.Agent(secret="right", insecure=True)


def test_a_wrong_secret_is_refused_and_logged():
    program = """
    import logging, udapl
    logging.basicConfig(level=logging.INFO)
    owner = udapl.Agent(secret="right")
    listener = owner.listen("127.0.0.1:0")
    udapl.Agent(secret=b"right").connect(listener.address)
    try:
        udapl.Agent(secret="wrong").connect(listener.address)
    except PermissionError as error:
        print(type(error))
    """
    done = python("-c", textwrap.dedent(program))
    assert done.stdout == "<class 'udapl.WrongSecretError'>\n" and "WARNING:udapl:refusing " in done.stderr


def test_the_log_outlasts_a_handler_that_raises():
    program = """
    import contextlib, logging, udapl
    class Failing(logging.Handler):
        def emit(self, record):
            print(record.getMessage())
            raise OSError("the handler's own fault")
    logging.getLogger("udapl").addHandler(Failing())
    listener = udapl.Agent(secret="right").listen("127.0.0.1:0")
    for _ in range(3):
        with contextlib.suppress(udapl.WrongSecretError):
            udapl.Agent(secret="wrong").connect(listener.address)
    """
    assert python("-c", textwrap.dedent(program)).stdout.count("refusing") == 3


def test_a_truncated_file_is_an_error_under_a_later_faulthandler():
    program = """
    import faulthandler, mmap, tempfile, udapl
    agent, file = udapl.Agent(transports=["shm"]), tempfile.TemporaryFile()
    file.truncate(1 << 20)
    memory, listener = agent.register(mmap.mmap(file.fileno(), 0)), agent.listen("127.0.0.1:0")
    faulthandler.enable()
    file.truncate(0)
    try:
        agent.connect(listener.address).run(udapl.Batch.read(memory, agent.allocate(100).lend().descriptor))
    except udapl.Error as error:
        print(error)
    """
    assert "truncated" in python("-c", textwrap.dedent(program)).stdout


def test_it_needs_no_rdma_library_and_no_numpy():
    done = python("-c", "import sys, udapl; print('numpy' in sys.modules, open('/proc/self/maps').read())")
    assert done.stdout.startswith("False") and "libibverbs" not in done.stdout and "librdmacm" not in done.stdout


def test_every_public_name_has_a_docstring():
    for kind in (getattr(udapl, name) for name in udapl.__all__):
        members = [member for name, member in vars(kind).items() if name[0] != "_"]
        assert all(it.__doc__ for it in [kind, *members] if callable(it) or isinstance(it, property))


def test_waits_need_no_descriptor(transport):
    program = """
    import asyncio, contextlib, logging, os, resource, threading
    # A long batch has further lanes connected in the background. One that finds no descriptor is rightly logged.
    logging.disable(logging.WARNING)
    batch = udapl.Batch.read(agent.register(bytearray(1 << 20)), owner.allocate(1 << 20).lend().descriptor)
    peer.run(batch)
    loops = [asyncio.new_event_loop() for _ in range(2)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with contextlib.suppress(OSError):
        while True:
            os.open("/dev/null", os.O_RDONLY)
    async def send():
        for _ in range(50):
            await peer.run_async(batch, notify=b"a")
    async def receive():
        return b"".join([await back.notification_async() for _ in range(50)])
    sender = threading.Thread(target=loops[0].run_until_complete, args=(send(),))
    sender.start()
    print(loops[1].run_until_complete(receive()) == b"a" * 50)
    sender.join()
    peer.run(batch, notify=b"b")
    peer.close()
    print(back.notification(), back.notification())
    """
    done = python("-c", CONNECTED + textwrap.dedent(program), transport=transport)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\nb'b' None\n", "")


def test_forked_workers_make_agents_while_their_parent_takes_peers():
    program = """
    import os, signal
    statuses = set()
    for _ in range(10):
        for _ in range(16):
            if os.fork() == 0:
                signal.alarm(30)
                with udapl.Agent() as own:
                    own.connect(listener.address)
                os._exit(0)
        statuses |= {os.wait()[1] for _ in range(16)}
    print(statuses)
    """
    done = python("-W", "ignore", "-c", CONNECTED + textwrap.dedent(program), transport="shm,rdma,tcp")
    assert (done.stdout, done.stderr) == ("{0}\n", "")


def test_a_forked_child_does_not_hide_its_parents_death(agent):
    program = """
    import os, sys, udapl
    listener = udapl.Agent().listen("127.0.0.1:0")
    print(listener.address, flush=True)
    peer = listener.accept()
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        address = parent.stdout.readline().strip()
        peer = agent.connect(address)
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        parent.wait()
        with pytest.raises(udapl.RefusedError):
            agent.connect(address)
        with pytest.raises(udapl.PeerLostError):
            peer.notification()
