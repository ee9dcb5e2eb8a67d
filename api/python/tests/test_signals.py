"""An exception from a signal's handler, which can come between any two bytecodes."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import sys
import threading

import pytest

import udapl
from udapl import Batch

PACKAGE = os.path.dirname(udapl.__file__)


class Interrupted(BaseException):
    pass


@contextlib.contextmanager
def interrupted_at(step):
    """Raises before that many of the package's bytecodes have run, but not in a loop's callbacks, which are no call."""
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise Interrupted
        return trace

    def enter(frame, event, argument):
        outermost = frame
        while outermost.f_back.f_code.co_filename.startswith(PACKAGE):
            outermost = outermost.f_back
        is_called = outermost.f_back.f_code.co_filename == __file__
        return trace(frame, event, argument) if is_called and frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(before)


def call(form, target, name, *arguments):
    async def awaited():
        return await getattr(target, name + "_async")(*arguments)

    return asyncio.run(awaited()) if form == "async" else getattr(target, name)(*arguments)


def at_every_step(attempt):
    """`attempt(interruption)` says whether it was interrupted. It is tried until it has too few steps for that."""
    for step in itertools.count():
        if not attempt(interrupted_at(step)):
            return


def outcome_of(interruption, *arguments):
    try:
        with interruption:
            return call(*arguments)
    except Interrupted:
        return Interrupted


@pytest.fixture(params=["blocking", "async"])
def form(request):
    return request.param


@pytest.mark.parametrize("transport", ["tcp"])
def test_no_step_of_a_wait_loses_a_notification(pair, form):
    def attempt(interruption):
        sender = threading.Timer(0.002, pair.peer.notify, (b"news",))
        sender.start()
        outcome = outcome_of(interruption, form, pair.back, "notification")
        sender.join()
        assert (pair.back.notification(timeout=30) if outcome is Interrupted else outcome) == b"news"
        return outcome is Interrupted

    at_every_step(attempt)


@pytest.mark.parametrize("transport", ["tcp"])
def test_no_step_of_a_wait_loses_a_peer(pair, form):
    def attempt(interruption):
        connected = []
        caller = threading.Thread(target=lambda: connected.append(pair.agent.connect(pair.listener.address)))
        caller.start()
        outcome = outcome_of(interruption, form, pair.listener, "accept")
        caller.join()
        accepted = pair.listener.accept(timeout=30) if outcome is Interrupted else outcome
        accepted.notify(b"yours")
        assert connected[0].notification() == b"yours"
        return outcome is Interrupted

    at_every_step(attempt)


def is_idle(memory):
    """Whether it can be closed with no wait: one step of the coroutine ends it."""

    async def step():
        with contextlib.suppress(StopIteration):
            memory.close_async().send(None)
            return False
        return True

    return asyncio.run(step())


@pytest.mark.parametrize("transport", ["tcp"])
def test_no_step_of_a_run_leaves_its_batch_going(pair, form):
    descriptor = pair.owner.register(b"\1" * (1 << 20)).lend().descriptor

    def attempt(interruption):
        data = bytearray(1 << 20)
        memory = pair.agent.register(data)
        outcome = outcome_of(interruption, form, pair.peer, "run", Batch.read(memory, descriptor))
        data[-1] = 2
        assert is_idle(memory)
        pair.peer.notify(b"")
        assert data[-1] == 2
        return outcome is Interrupted

    at_every_step(attempt)


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("closed", ["loan", "memory"])
def test_no_step_of_closing_leaves_a_loan_open(pair, form, closed):
    ours = pair.agent.register(bytearray(1))

    def attempt(interruption):
        memory = pair.owner.register(bytearray(1))
        loan = memory.lend()
        outcome = outcome_of(interruption, form, loan if closed == "loan" else memory, "close")
        with pytest.raises(udapl.StaleError):
            pair.peer.run(Batch.read(ours, loan.descriptor))
        return outcome is Interrupted

    at_every_step(attempt)


@pytest.fixture
def alarm():
    """Has `Interrupted` raised once, after so many seconds. SIGALRM is the timeout's."""

    def handler(number, frame):
        raise Interrupted

    before, main = signal.signal(signal.SIGUSR1, handler), threading.get_ident()
    yield lambda seconds: threading.Timer(seconds, signal.pthread_kill, (main, signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_at_any_moment_of_a_run_aborts_it_for_good(stopped, alarm):
    moments = random.Random(1)
    for _ in range(10):
        timer = alarm(moments.uniform(0, 0.002))
        with pytest.raises(Interrupted):
            timer.start()
            stopped.peer.run(stopped.batch)
        timer.join()
    assert is_idle(stopped.memory)
    stopped.resume()
    assert not stopped.data.any()


@pytest.mark.parametrize("wait", ["notification", "accept"])
def test_a_signal_ends_a_wait(pair, alarm, wait):
    with pytest.raises(Interrupted):
        alarm(0.01).start()
        getattr(pair.back if wait == "notification" else pair.listener, wait)()


def test_a_handler_can_wait_too(pair):
    got = []

    def handler(number, frame):
        threading.Timer(0.01, pair.peer.notify, (b"inner",)).start()
        got.append(pair.back.notification())
        pair.peer.notify(b"outer")

    before = signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    got.append(pair.back.notification())
    signal.signal(signal.SIGUSR1, before)
    assert got == [b"inner", b"outer"]
