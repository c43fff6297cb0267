"""An error goes to the one who can act on it."""

import anyio
import pytest
from channel_support import Recorder, adding, dial, read_exactly, settle
from support import leaves, serving

from loopgroup.codecs import LengthFieldEncoder, TextCodec

pytestmark = pytest.mark.anyio

TOO_LONG = bytes(256)


@pytest.fixture
async def messages(loop, ours):
    return (await loop.register(ours, adding(LengthFieldEncoder(1)))).messages()


async def test_on_its_loop_a_sender_gets_the_encoders_error(loop, messages, theirs):
    with pytest.raises(ValueError, match="wider"):
        await loop.run(messages.send, TOO_LONG)
    await messages.send(b"ok")
    assert read_exactly(theirs, 3) == b"\2ok"


@pytest.mark.parametrize("call", ["send", "receive", "send_eof", "drain", "aclose"])
async def test_from_elsewhere_its_next_call_does(loop, messages, theirs, call):
    await messages.send(TOO_LONG)
    if call.startswith("send"):
        settle(loop)  # The others wait for the loop anyway.
    with pytest.raises(ValueError, match="wider"), anyio.fail_after(5):
        arguments = [b"never"] * (call == "send")
        await getattr(messages.channel if call == "drain" else messages, call)(*arguments)
    if call != "aclose":
        await messages.send(b"ok")
        assert read_exactly(theirs, 3) == b"\2ok"


async def test_another_task_is_not_given_that_error(loop, messages, theirs):
    await messages.send(TOO_LONG)
    settle(loop)
    theirs.sendall(b"in")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(messages.send, b"ok")
        tasks.start_soon(messages.receive)
    with pytest.raises(ValueError, match="wider"):
        await messages.send(b"never")


async def test_if_there_is_no_next_call_the_service_gets_it(group):
    async def handler(messages):
        await group.loops[1 - messages.channel.loop.index].run(messages.send, TOO_LONG)

    options = {"messages": True, "initializer": adding(LengthFieldEncoder(1))}
    with pytest.raises(ExceptionGroup) as caught:
        async with serving(group.serve_tcp, handler, **options) as server:
            with dial(server):
                await anyio.sleep(5)
    assert [type(error) for error in leaves(caught.value)] == [ValueError]


@pytest.mark.parametrize("message", [b"bytes", "text"])
async def test_a_write_after_the_peer_has_closed_is_dropped_and_drain_raises(
    loop, ours, theirs, message
):
    channel = await loop.register(ours, adding(TextCodec(), Recorder()))
    theirs.close()
    await channel.close_future
    channel.write(message)
    with pytest.raises(anyio.ClosedResourceError):
        await channel.drain()
