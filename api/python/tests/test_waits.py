import asyncio
import contextlib
import errno
import os
import resource
import signal
import sys
import threading
import time
import types
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest

import udapl
from udapl import Batch


def stays_zero(stopped):
    stopped.resume()
    return not stopped.data.any()


def test_a_timeout_aborts_a_read_for_good(stopped):
    with pytest.raises(TimeoutError) as raised:
        stopped.peer.run(stopped.batch, timeout=0.05)
    assert isinstance(raised.value, udapl.Error) and stays_zero(stopped)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_of_its_wait_aborts_a_transfer(stopped, is_async):
    transfer = stopped.peer.start(stopped.batch)
    with pytest.raises(udapl.TimedOutError):
        asyncio.run(transfer.wait_async(timeout=0.05)) if is_async else transfer.wait(timeout=0.05)
    assert transfer.done() and stays_zero(stopped)


def test_transfers_can_be_awaited(pair):
    data, loans = bytearray(2), [pair.owner.register(text).lend() for text in (b"a", b"b", b"c")]
    memory = pair.agent.register(data)
    batches = [udapl.Batch.read(memory, loan.descriptor, place % 2) for place, loan in enumerate(loans)]
    loans[2].close()

    async def run():
        await asyncio.gather(*map(pair.peer.start, batches[:2]))
        with pytest.raises(udapl.StaleError):
            await pair.peer.start(batches[2])

    asyncio.run(run())
    assert data == b"ab"


def test_only_a_failure_that_nothing_waits_for_is_logged(stopped, caplog):
    with pytest.raises(udapl.TimedOutError):
        stopped.peer.start(stopped.batch, timeout=0.01).wait()
    stopped.peer.start(stopped.batch).cancel()
    stopped.peer.start(stopped.batch, timeout=0.2)
    while "nothing waited for" not in caplog.text:
        time.sleep(0.01)
    [record] = [record for record in caplog.records if "a transfer" in record.message]
    assert record.levelname == "WARNING" and "deadline" in record.message


def test_an_unconfirmed_notification_is_in_doubt(stopped):
    with pytest.raises(TimeoutError) as raised:
        stopped.peer.notify(b"", timeout=0.2)
    assert raised.value.in_doubt


def test_wait_for_keeps_the_note_of_a_doubt(stopped):
    with pytest.raises(asyncio.TimeoutError) as raised:
        asyncio.run(asyncio.wait_for(stopped.peer.notify_async(b""), 0.2))
    # Python 3.10 wraps the task's exception in another.
    cancelled = raised.value.__cause__ if sys.version_info >= (3, 11) else raised.value.__cause__.__context__
    assert cancelled.__notes__[0].startswith("udapl: ")


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python then installs no handler for it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_aborts_a_read_for_good(stopped, ctrl_c):
    transfer = stopped.peer.start(stopped.batch)
    # The timer's thread can run only if the wait releases the GIL.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        transfer.wait()
    assert transfer.done() and stays_zero(stopped)


@pytest.mark.parametrize("cancels", [1, 5])
def test_a_cancelled_tasks_batch_has_stopped_when_it_ends(stopped, cancels):
    async def main():
        transfer = stopped.peer.start(stopped.batch)
        task = asyncio.create_task(transfer.wait_async())
        for _ in range(cancels):
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and transfer.done()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.peer.run_async(stopped.batch), 0.05)

    asyncio.run(main())
    assert stays_zero(stopped)


def test_a_wait_that_is_cancelled_before_its_first_step_aborts_too(stopped):
    async def main():
        transfer = stopped.peer.start(stopped.batch)
        for _ in range(2):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(transfer.wait_async(), 0)
            assert transfer.done()
        with pytest.raises(udapl.AbortedError):
            await transfer.wait_async()

    asyncio.run(main())
    assert stays_zero(stopped)


@pytest.mark.parametrize("closed", ["transfer", "memory", "peer", "agent"])
def test_closing_aborts_a_batch_for_all_who_wait(stopped, closed):
    stopped.transfer = stopped.peer.start(stopped.batch)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(stopped.transfer.wait), pool.submit(asyncio.run, stopped.transfer.wait_async())]
        getattr(stopped, closed).close()
        assert [type(wait.exception()) for wait in waits] == [udapl.AbortedError] * 2


def test_a_killed_peer_is_a_connection_error(stopped):
    transfer = stopped.peer.start(stopped.batch)
    stopped.child.kill()
    for wait in [transfer.wait, stopped.peer.notification]:
        with pytest.raises(ConnectionError):
            wait()


def test_waits_that_time_out_lose_nothing(pair):
    for wait in [pair.back.notification, pair.listener.accept]:
        with pytest.raises(TimeoutError):
            wait(timeout=0.01)
        with pytest.raises(ValueError, match="timeout"):
            wait(timeout=float("nan"))
    pair.peer.notify(b"first")
    pair.peer.close()
    assert list(iter(pair.back.notification, None)) == [b"first"]
    with pair.agent.connect(pair.listener.address):
        assert pair.listener.accept(timeout=float("inf")).paths()


def test_many_tasks_share_one_descriptor(transport):
    count = 2000

    async def main():
        async with udapl.Agent(transports=transport) as agent, udapl.Agent() as owner:
            listener = await owner.listen_async("127.0.0.1:0")
            peer, back = await asyncio.gather(agent.connect_async(listener.address), listener.accept_async())
            data = bytearray(count)
            memory, descriptor = agent.register(data), owner.register(b"x").lend().descriptor
            before = len(os.listdir("/proc/self/fd"))
            waits = [asyncio.create_task(back.notification_async()) for _ in range(count)]
            await asyncio.sleep(0)
            assert len(os.listdir("/proc/self/fd")) < before + 10
            runs = [peer.run_async(Batch.read(memory, descriptor, at), notify=b"%d" % at) for at in range(count)]
            await asyncio.gather(*runs)
            assert sorted(map(int, await asyncio.gather(*waits))) == list(range(count)) and data == b"x" * count
            with pytest.raises(TimeoutError):
                await back.notification_async(timeout=0.01)
            await peer.notify_async(b"last")
            assert await back.notification_async() == b"last"

    asyncio.run(main())


def test_closing_a_listener_ends_its_accept_and_frees_its_port(agent):
    async def main():
        listener = agent.listen("127.0.0.1:0")
        accept = asyncio.create_task(listener.accept_async())
        await asyncio.sleep(0)
        with pytest.raises(OSError) as raised:
            agent.listen(listener.address)
        assert raised.value.errno == errno.EADDRINUSE
        listener.close()
        with pytest.raises(udapl.Error, match="closed"):
            await accept
        with pytest.raises(ConnectionRefusedError):
            await agent.connect_async(listener.address)

    asyncio.run(main())


def test_a_notification_wakes_one_thread_of_many(pair):
    count = 100

    def wait():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        pair.back.notification()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    with ThreadPoolExecutor(count) as pool:
        waits = [pool.submit(wait) for _ in range(count)]
        pending = set(waits)
        while pending:
            pair.peer.notify(b"")
            pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED).not_done
    # Waking all would have each sleep 50 times on average. The GIL accounts for a few.
    assert sum(wait.result() for wait in waits) < 15 * count


def test_a_notification_resumes_one_task_of_many(pair):
    count, steps = 100, []

    @types.coroutine
    def wait():
        for future in pair.back.notification_async().__await__():
            steps.append(future)
            yield future

    async def main():
        async def counted():
            await wait()

        pending = [asyncio.create_task(counted()) for _ in range(count)]
        await asyncio.sleep(0)
        while pending:
            await pair.peer.notify_async(b"")
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    asyncio.run(main())
    assert count <= len(steps) < 5 * count


def test_a_task_that_is_cancelled_or_not_run_holds_up_no_other_waiter(pair):
    async def start():
        tasks = [asyncio.create_task(pair.back.notification_async()) for _ in range(3)]
        await asyncio.sleep(0)
        return tasks

    with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor() as pool:
        first, second, third = loop.run_until_complete(start())
        thread = pool.submit(pair.back.notification)
        pair.peer.notify(b"for the thread")
        assert thread.result() == b"for the thread"
        pair.peer.notify(b"a")
        pair.peer.notify(b"b")
        first.cancel()
        assert loop.run_until_complete(asyncio.gather(second, third)) == [b"a", b"b"]
