import logging

import pytest
from channel_support import Recorder

from loopgroup.handlers import Idle, IdleState, IdleStateHandler, IdleTimeoutError, LoggingHandler
from loopgroup.testing import EmbeddedChannel


@pytest.mark.parametrize(
    ("state", "reset_by"),
    [("read", {"inbound"}), ("write", {"outbound"}), ("both", {"inbound", "outbound"})],
)
@pytest.mark.parametrize("traffic", ["inbound", "outbound"])
def test_only_the_right_traffic_resets_an_idle_timer(state, reset_by, traffic):
    recorder = Recorder()
    channel = EmbeddedChannel(IdleStateHandler(**{state: 10}), recorder)
    channel.advance(6)
    getattr(channel, f"write_{traffic}")(b"x")
    channel.advance(9 if traffic in reset_by else 3)
    assert recorder.given("user_event") == []
    channel.advance(11)
    kind = IdleState[state.upper()]
    assert recorder.given("user_event") == [Idle(kind, True), Idle(kind, False)]
    channel.finish()


def test_a_removed_idle_handler_is_silent_and_one_with_close_closes():
    recorder = Recorder()
    channel = EmbeddedChannel(IdleStateHandler(1), recorder, IdleStateHandler(5, close=True))
    channel.pipeline.remove(IdleStateHandler)
    with pytest.raises(IdleTimeoutError):
        channel.advance(5)
    assert not channel.is_open and recorder.given("user_event") == []


def test_logging_passes_everything_on_and_cannot_be_forged_or_flooded(caplog):
    caplog.set_level(logging.DEBUG, "loopgroup")
    plain, logged = Recorder(), Recorder()
    for channel in (EmbeddedChannel(plain), EmbeddedChannel(LoggingHandler(), logged)):
        assert channel.write_inbound("a\nforged" * 999) and channel.write_outbound(b"out")
        channel.finish()
    assert logged.events == plain.events
    assert any("write b'out'" in line for line in caplog.messages)
    assert all("\n" not in line and len(line) < 300 for line in caplog.messages)
