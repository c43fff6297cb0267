import asyncio
import socket
import time

import pytest

import loopgroup


@pytest.fixture
def run(selector):
    def factory():
        return loopgroup.new_event_loop(selector=selector)

    with asyncio.Runner(loop_factory=factory, debug=True) as runner:
        runner.get_loop().slow_callback_duration = 99
        yield runner.run


def test_callbacks_keep_the_stock_order(run):
    async def main():
        loop, steps, lost = asyncio.get_running_loop(), [], asyncio.Event()

        class Protocol(asyncio.Protocol):
            def connection_lost(self, error):
                steps.append("lost")
                lost.set()

        ours, theirs = socket.socketpair()
        with theirs:
            transport, _ = await loop.create_connection(Protocol, sock=ours)
            loop.call_soon(steps.append, "earlier")
            transport.close()
            await lost.wait()
        return steps

    assert run(main()) == ["earlier", "lost"]


@pytest.mark.parametrize("kind", ["reader", "protocol"])
def test_a_slow_io_callback_is_logged(run, logs, kind):
    async def main():
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def be_slow(*_):
            loop.slow_callback_duration = 0.02
            time.sleep(0.021)
            loop.call_soon(setattr, loop, "slow_callback_duration", 99)
            loop.remove_reader(other)
            done.set()

        class Protocol(asyncio.Protocol):
            data_received = be_slow

        (ours, theirs), (other, others_peer) = socket.socketpair(), socket.socketpair()
        with theirs, other, others_peer:
            transport, _ = await loop.create_connection(Protocol, sock=ours)
            loop.add_reader(other, be_slow)
            (theirs if kind == "protocol" else others_peer).send(b"x")
            await done.wait()
            transport.close()
            await asyncio.sleep(0)

    run(main())
    assert logs.take("Executing")
