import gc
import socket

import pytest
from channel_support import Echo, Recorder, adding, read_exactly, read_to_eof, reset, settle
from support import block_until

from loopgroup import ChannelHandler
from loopgroup.codecs import LineDecoder
from loopgroup.testing import EmbeddedChannel


class Tag(ChannelHandler):
    def __init__(self, tag):
        self.tag = tag

    def channel_read(self, ctx, message):
        ctx.fire_channel_read(message + self.tag)

    def write(self, ctx, message):
        ctx.write(message + self.tag)


def tags(channel):
    channel.write_inbound("")
    return channel.read_inbound()


def register(loop, sock, initializer):
    return loop.submit(loop.register, sock, initializer).result()


def test_events_of_a_whole_life_come_in_order_on_the_loop(loop, ours, theirs):
    recorder = Recorder()
    theirs.sendall(b"x")
    theirs.shutdown(socket.SHUT_WR)
    register(loop, ours, adding(recorder, Echo())).close_future.result()
    assert recorder.names == [
        *("handler_added", "channel_registered", "channel_active"),
        *("channel_read", "write", "flush", "channel_read_complete", "close"),
        *("channel_inactive", "channel_unregistered", "handler_removed"),
    ]
    assert set(recorder.threads) == {loop.name}
    assert read_to_eof(theirs) == b"x"


def test_half_closure_is_one_event_and_replies_go_on(loop, ours, theirs):
    def initializer(channel):
        channel.allow_half_closure = True
        channel.pipeline.add_last(recorder)

    recorder = Recorder()
    channel = register(loop, ours, initializer)
    theirs.shutdown(socket.SHUT_WR)
    block_until(lambda: "channel_input_shutdown" in recorder.names)
    channel.write_and_flush(b"reply")
    assert read_exactly(theirs, 5) == b"reply"
    settle(loop)
    assert recorder.names.count("channel_input_shutdown") == 1 and channel.is_open


def test_a_reset_is_one_exception_and_is_not_logged(loop, ours, theirs):
    recorder = Recorder()
    channel = register(loop, ours, adding(recorder))
    reset(theirs)
    channel.close_future.result()
    assert [type(e) for e in recorder.given("exception_caught")] == [ConnectionResetError]


def test_a_bug_is_seen_once_then_logged_and_closes_the_channel(loop, ours, theirs, logs):
    class Faulty(ChannelHandler):
        def channel_read(self, ctx, message):
            raise FileNotFoundError("a handler's own")

    recorder = Recorder()
    channel = register(loop, ours, adding(Faulty(), recorder))
    theirs.sendall(b"x")
    channel.close_future.result()
    assert len(recorder.given("exception_caught")) == len(logs.take("a handler's own")) == 1


def test_inbound_runs_forwards_and_outbound_backwards():
    channel = EmbeddedChannel(Tag("a"), Tag("b"), Echo(), Tag("c"))
    channel.write_inbound("<")
    assert channel.read_outbound() == "<abba"
    channel.write_outbound(">")
    assert channel.read_outbound() == ">cba"


def test_every_kind_of_change():
    b = Tag("b")
    channel = EmbeddedChannel(b)
    pipeline = channel.pipeline
    pipeline.add_first(Tag("0"), Tag("1"))
    pipeline.add_last(Tag("z"), name="last")
    pipeline.add_before(b, Tag("a"))
    pipeline.add_after(b, Tag("c"), "c")
    assert tags(channel) == "01abcz"
    assert pipeline.replace("c", Tag("C"), "c").tag == "c"
    assert pipeline.remove(Tag).tag == "0"
    assert tags(channel) == "1abCz"
    assert pipeline.get("last").tag == "z" and pipeline.get("absent") is None
    with pytest.raises(ValueError, match="two handlers"):
        pipeline.add_last(Tag("!"), name="last")
    with pytest.raises(KeyError):
        pipeline.remove("absent")
    assert tags(channel) == "1abCz"


def test_bad_handlers_are_refused_when_added():
    class Async(ChannelHandler):
        async def channel_read(self, ctx, message): ...

    decoder = LineDecoder(5)
    first = EmbeddedChannel(decoder)
    pipeline = EmbeddedChannel().pipeline
    for error, handler in [(TypeError, Async()), (TypeError, Echo), (ValueError, decoder)]:
        with pytest.raises(error):
            pipeline.add_last(Echo(), handler)
    assert list(pipeline) == []
    first.finish()
    pipeline.add_last(decoder)
    pipeline.remove(decoder)


def test_a_channel_that_is_dropped_unclosed_lets_go_of_its_handlers():
    decoder = LineDecoder(5)
    EmbeddedChannel(decoder)
    gc.collect()
    assert EmbeddedChannel(decoder).write_inbound(b"\n")


def test_a_removed_context_still_passes_events_on():
    class Once(ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.pipeline.replace(self, Tag("new"))
            ctx.fire_channel_read(message + "once,")

    channel = EmbeddedChannel(Once(), Tag("!"))
    assert [tags(channel), tags(channel)] == ["once,new!", "new!"]


def test_nested_initializers_keep_their_place():
    class Setup(ChannelHandler):
        def __init__(self, *handlers):
            self.handlers = handlers

        def handler_added(self, ctx):
            ctx.pipeline.add_last(*self.handlers)
            ctx.pipeline.remove(self)

    assert tags(EmbeddedChannel(Setup(Tag("a"), Setup(Tag("b")), Tag("c")), Tag("d"))) == "abcd"


def test_a_handler_is_not_called_for_events_it_does_not_override(monkeypatch):
    channel = EmbeddedChannel(*[ChannelHandler() for _ in range(3)])
    calls = []
    for name in ("channel_read", "channel_read_complete", "write", "flush", "close"):
        monkeypatch.setattr(ChannelHandler, name, lambda *args: calls.append(args))
    assert channel.write_inbound(1) and channel.write_outbound(2) and channel.finish()
    assert calls == []


@pytest.mark.parametrize("how", ["raises", "writes"])
def test_a_failure_in_exception_caught_does_not_recurse(how):
    class Encoder(ChannelHandler):
        def write(self, ctx, message):
            raise KeyError(message)

    class Catcher(ChannelHandler):
        calls = 0

        def channel_read(self, ctx, message):
            raise ValueError

        def exception_caught(self, ctx, exception):
            self.calls += 1
            if how == "raises":
                raise KeyError
            ctx.write("sorry")

    catcher = Catcher()
    with pytest.raises(KeyError):
        EmbeddedChannel(Encoder(), catcher).write_inbound(1)
    assert catcher.calls == 1


def test_closing_inside_a_read_removes_handlers_later_and_tail_first():
    steps = []

    class Closer(ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.close()
            steps.append("read ended")

        def handler_removed(self, ctx):
            steps.append(self)

    first, last = Closer(), Closer()
    channel = EmbeddedChannel(first, last)
    channel.write_inbound(1)
    assert steps == ["read ended", last, first]
    late = Recorder()
    channel.pipeline.add_last(late)
    assert late.names == ["handler_added", "handler_removed"]


def test_a_write_made_during_a_flush_is_sent_in_order(loop, ours, theirs):
    class Trailer(ChannelHandler):
        def flush(self, ctx):
            ctx.flush()
            ctx.pipeline.remove(self)
            ctx.channel.write_and_flush(b"2")

    channel = register(loop, ours, adding(Trailer()))
    channel.write_and_flush(b"1")
    channel.write_and_flush(b"3")
    assert read_exactly(theirs, 3) == b"123"


def test_embedded_channel_has_a_clock_and_keeps_eof_behind_input():
    recorder = Recorder()
    channel = EmbeddedChannel(recorder)
    channel.loop.schedule(5, channel.write_and_flush, "due")
    never = channel.loop.schedule(6, channel.write_and_flush, "never")
    channel.advance(4.9)
    assert channel.read_outbound() is None
    channel.advance(0.2)
    assert channel.read_outbound() == "due"
    channel.auto_read = False
    assert not channel.write_inbound(1, 2)
    channel.end_input()
    channel.auto_read = True
    channel.run_pending()
    assert recorder.given("channel_read") == [1, 2] and not channel.is_open
    assert channel.finish() and never.cancelled()
