"""The states of a connection's two directions and of its ending, and every move between them."""

import enum


class _Key(enum.Enum):
    __hash__ = object.__hash__  # An enum's own is a Python function, and these are looked up.


class Input(_Key):
    OPEN = "reads when data is wanted"
    EOF_HELD = "the peer's EOF waits behind unread bytes"
    ERROR_HELD = "a failure waits behind unread bytes"
    ENDED = "EOF was delivered"
    DISCARDING = "reads and drops, until the peer's EOF"
    CLOSED = "reads nothing more"


class Output(_Key):
    OPEN = "takes writes"
    FINISHING = "sends what it has, then EOF"
    ENDED = "EOF was sent"
    CLOSING = "sends what it has, then closes"
    BROKEN = "sending failed; the peer's last bytes are delivered"
    CLOSED = "closed, with everything sent"
    ABORTED = "closed at once"


class Ending(enum.IntEnum):
    """What the program has asked of a channel, from any thread. It only moves forward.

    It is ahead of Output for as long as the request waits in the outbox, or a handler holds it.
    """

    NONE = 0
    EOF = 1  # Nothing more may be sent.
    CLOSE = 2  # By close() or abort(). What has arrived can still be received.
    STREAM_CLOSE = 3  # By aclose(). Nothing more may be received either.


class Event(_Key):
    PEER_EOF = "peer's EOF"
    READ_FAILED = "read fails"
    EOF_DELIVERED = "EOF delivered"
    SHUTDOWN = "shutdown_output"
    CLOSE = "close"
    EMPTIED = "all sent"
    SEND_FAILED = "send fails"
    ABORT = "abort, error or timeout"


# An event that is not listed for a state leaves that state as it is.
INPUT_MOVES = {
    (Input.OPEN, Event.PEER_EOF): Input.EOF_HELD,
    (Input.OPEN, Event.READ_FAILED): Input.ERROR_HELD,
    (Input.OPEN, Event.CLOSE): Input.DISCARDING,
    (Input.OPEN, Event.ABORT): Input.CLOSED,
    (Input.EOF_HELD, Event.EOF_DELIVERED): Input.ENDED,
    (Input.EOF_HELD, Event.READ_FAILED): Input.ERROR_HELD,
    (Input.EOF_HELD, Event.CLOSE): Input.CLOSED,
    (Input.EOF_HELD, Event.ABORT): Input.CLOSED,
    (Input.ERROR_HELD, Event.CLOSE): Input.CLOSED,
    (Input.ERROR_HELD, Event.ABORT): Input.CLOSED,
    (Input.ENDED, Event.CLOSE): Input.CLOSED,
    (Input.ENDED, Event.ABORT): Input.CLOSED,
    (Input.DISCARDING, Event.PEER_EOF): Input.CLOSED,
    (Input.DISCARDING, Event.READ_FAILED): Input.CLOSED,
    (Input.DISCARDING, Event.ABORT): Input.CLOSED,
}
OUTPUT_MOVES = {
    (Output.OPEN, Event.SHUTDOWN): Output.FINISHING,
    (Output.OPEN, Event.CLOSE): Output.CLOSING,
    (Output.OPEN, Event.SEND_FAILED): Output.BROKEN,
    (Output.OPEN, Event.ABORT): Output.ABORTED,
    (Output.FINISHING, Event.EMPTIED): Output.ENDED,
    (Output.FINISHING, Event.CLOSE): Output.CLOSING,
    (Output.FINISHING, Event.SEND_FAILED): Output.BROKEN,
    (Output.FINISHING, Event.ABORT): Output.ABORTED,
    (Output.ENDED, Event.CLOSE): Output.CLOSING,
    (Output.ENDED, Event.SEND_FAILED): Output.BROKEN,
    (Output.ENDED, Event.ABORT): Output.ABORTED,
    (Output.CLOSING, Event.EMPTIED): Output.CLOSED,
    (Output.CLOSING, Event.SEND_FAILED): Output.BROKEN,
    (Output.CLOSING, Event.ABORT): Output.ABORTED,
    (Output.BROKEN, Event.ABORT): Output.ABORTED,
}
