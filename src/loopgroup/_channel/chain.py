"""The inside of a pipeline: how events pass from handler to handler. Loop thread only."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from .._socket.connection import Connection
from .._socket.receiver import Receiver
from .._socket.states import Output
from . import claims
from .file_writer import FileWriter
from .mailbox import Mailbox

_WRITING = Output.OPEN
_NO_OVERRIDES: frozenset[str] = frozenset()


class Ends(Receiver):
    """Where a chain's input comes from, and where the events go that pass every handler."""

    __slots__ = ()

    def keep(self, message: Any) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def close_socket(self) -> None:
        raise NotImplementedError


@runtime_checkable
class Buffering(Protocol):
    """A handler that holds input back."""

    def take_buffered(self) -> bytes: ...


class Node:
    """A handler's place in the chain, a ring in which one node with no handler is both ends."""

    __slots__ = (
        *("_is_catching", "chain", "completer", "context", "flusher", "handler", "has_credit"),
        *("is_removed", "is_replaced", "name", "next", "overrides", "previous", "reader", "timers"),
        "writer",
    )

    def __init__(
        self, chain: Chain, handler: Any, name: str | None, overrides: frozenset[str]
    ) -> None:
        self.chain = chain
        self.handler = handler
        self.name = name
        self.overrides = overrides
        self.context: Any = None
        self.timers: set[Any] | None = None
        self.is_removed = self.is_replaced = self._is_catching = False
        self.has_credit = False  # It has been given a message, so it may pass one on.
        self.next = self.previous = self
        # Where the four busy events go next. None once removed, since only the nodes in the
        # chain are kept up to date.
        self.reader: Node | None = None
        self.completer: Node | None = None
        self.writer: Node | None = None
        self.flusher: Node | None = None

    def takes(self, event: str) -> bool:
        return self.handler is None or event in self.overrides

    def after(self, event: str) -> Node:
        node = self
        while node.is_removed:  # Go by its place, where others may have been added since.
            node = node.previous
        node = node.next
        while not node.takes(event):
            node = node.next
        return node

    def before(self, event: str) -> Node:
        node = self.next if self.is_replaced else self.previous
        while node.is_removed or not node.takes(event):
            node = node.previous
        return node

    def fire(self, event: str, *args: Any) -> None:
        self.after(event).call(event, args)

    def call(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exception_caught":
            self.catch(args[0])
        elif self.handler is not None:
            try:
                getattr(self.handler, event)(self.context, *args)
            except BaseException as error:
                self.catch(error)

    def catch(self, error: BaseException) -> None:
        if self.handler is None:
            return self.chain.ends.fail(error)
        # What fails while a handler deals with a failure goes past it. Otherwise one that
        # answers each error with a bad write would never stop.
        if self._is_catching or "exception_caught" not in self.overrides:
            return self.fire("exception_caught", error)
        self._is_catching = True
        try:
            self.handler.exception_caught(self.context, error)
        except BaseException as another:
            self.fire("exception_caught", another)
        finally:
            self._is_catching = False

    def catch_outbound(self, error: BaseException) -> None:
        if self.handler is None:  # The connection's own, which every handler may see.
            self.fire("exception_caught", error)
        else:
            self.catch(error)

    def pass_read(self, message: Any) -> None:
        target = self.reader
        if target is None:
            target = self.after("channel_read")
            if type(message) is bytes and isinstance(self.handler, Buffering):
                self.chain.raw = message  # A removed decoder gives up what it had not decoded.
        target.read(message)

    def read(self, message: Any) -> None:
        if self.handler is None:
            return self.chain.ends.keep(message)
        self.has_credit = True
        try:
            self.handler.channel_read(self.context, message)
        except BaseException as error:
            self.catch(error)
        self.has_credit = False

    def pass_read_complete(self) -> None:
        target = self.completer
        if target is None:
            target = self.after("channel_read_complete")
        if target.handler is not None:
            try:
                target.handler.channel_read_complete(target.context)
            except BaseException as error:
                target.catch(error)

    def write(self, message: Any) -> None:
        """The handler's own. It waits behind a file, unless it may be a part of that file."""
        file_writer = self.chain.file_writer
        if file_writer is None or self.takes("write"):
            self.pass_write(message)
        else:
            file_writer.hold_write(self._write_late, message)

    def _write_late(self, message: Any) -> None:
        self.write(message)
        self.pass_flush()  # The handler's own flush has gone ahead.

    def pass_write(self, message: Any) -> None:
        chain = self.chain
        if chain.connection.output is not _WRITING:  # Its encoders may be gone.
            chain.connection.dropped_write |= type(message) is not bytes or len(message) > 0
            return
        target = self.writer
        if target is None:
            target = self.before("write")
        try:
            if target.handler is None:
                chain.connection.write(message)
            else:
                target.handler.write(target.context, message)
        except BaseException as error:
            if chain.has_sender and isinstance(error, Exception):
                raise
            target.catch_outbound(error)

    def pass_flush(self) -> None:
        target = self.flusher
        if target is None:
            target = self.before("flush")
        try:
            if target.handler is None:
                self.chain.connection.flush()
            else:
                target.handler.flush(target.context)
        except BaseException as error:
            target.catch_outbound(error)

    def pass_close(self) -> None:
        self.chain.mailbox.run_posted()
        target = self.before("close")
        if target.handler is None:
            self.chain.ends.close_socket()
        else:
            target.call("close", ())

    def claim_read(self, upcoming: Any) -> bool:
        chain, connection = self.chain, self.chain.connection
        if not connection.takes_input():
            connection.reader.has_unused = True
            return False
        has_credit, self.has_credit = self.has_credit, False
        is_hello = len(upcoming) > 1 and upcoming[0] == 0x16 and chain.holds_hello(upcoming)
        if not is_hello and (has_credit or connection.reader.claim()):
            return True
        if self not in chain.deferred:
            chain.deferred += (self,)
        connection.reader.is_held_above = True
        return False


class Chain:
    __slots__ = (
        *("connection", "deferred", "ends", "has_sender", "head", "is_finished", "mailbox"),
        *("file_writer", "raw", "tail"),
    )

    def __init__(self, mailbox: Mailbox, ends: Ends) -> None:
        self.mailbox = mailbox
        self.connection: Connection = mailbox.connection
        self.ends = ends
        self.deferred: tuple[Node, ...] = ()  # Those that hold input back, the furthest first.
        self.raw: Any = None  # The peer's own bytes, while they are on their way through.
        self.file_writer: FileWriter | None = None  # While a file passes through the handlers.
        self.has_sender = False  # A failure to write is raised, since someone awaits it.
        self.is_finished = False
        self.head = self.tail = Node(self, None, None, _NO_OVERRIDES)
        self._reroute()

    def is_empty(self) -> bool:
        return self.head.next is self.tail

    def nodes(self) -> list[Node]:
        nodes = []
        node = self.head.next
        while node is not self.tail:
            nodes.append(node)
            node = node.next
        return nodes

    def resume_deferred(self) -> None:
        node, waiting, self.deferred = self.deferred[0], self.deferred[1:], ()
        node.read(b"")
        self.deferred += tuple([other for other in waiting if other not in self.deferred])
        self.connection.reader.is_held_above = bool(self.deferred)
        if not node.is_removed:
            node.pass_read_complete()

    def holds_hello(self, upcoming: Any) -> bool:
        """Keep the first record of a TLS handshake from being decoded ahead of its stream.

        The stream's task may be about to call start_tls(), and a decoder would tear it apart.
        """
        start = bytes(upcoming[:6])  # As much as has come.
        is_hello = start[1] == 3 and start[2:3] <= b"\4" and start[5:] in (b"", b"\1")
        mailbox = self.mailbox
        return (
            is_hello and mailbox.has_stream and mailbox.is_used and mailbox.pause_unless_awaited()
        )

    def take_buffered(self) -> bytes:
        """What the handlers hold of the input, oldest first."""
        nodes = [node for node in self.deferred if node.is_removed] + self.nodes()[::-1]
        self.deferred = ()
        self.connection.reader.is_held_above = False
        holders = [node.handler for node in nodes if isinstance(node.handler, Buffering)]
        return b"".join([holder.take_buffered() for holder in holders])

    def insert(self, node: Node, after: Node) -> None:
        node.previous = after
        node.next = after.next
        after.next.previous = node
        after.next = node
        self._reroute()
        if "handler_added" in node.overrides:
            node.call("handler_added", ())
        if self.is_finished:
            self.finish()

    def replace(self, old: Node, new: Node) -> None:
        """Whatever the old handler still passes on, in either direction, goes to the new."""
        self.unlink(old)
        old.next, old.is_replaced = new, True
        self.insert(new, old.previous)
        self.dismiss(old)

    def unlink(self, node: Node) -> None:
        node.previous.next = node.next
        node.next.previous = node.previous
        node.is_removed = True
        node.reader = node.completer = node.writer = node.flusher = None
        self._reroute()

    def dismiss(self, node: Node) -> None:
        if "handler_removed" in node.overrides:
            node.call("handler_removed", ())
        for timer in list(node.timers or ()):
            timer.cancel()
        claims.release_handler(node.handler)

    def finish(self) -> None:
        self.is_finished = True
        self.deferred = ()
        while not self.is_empty():
            node = self.tail.previous
            self.unlink(node)
            self.dismiss(node)

    def _reroute(self) -> None:
        reader = completer = writer = flusher = end = self.head
        node = end.previous
        while node is not end:
            node.reader, node.completer = reader, completer
            if "channel_read" in node.overrides:
                reader = node
            if "channel_read_complete" in node.overrides:
                completer = node
            node = node.previous
        node = end.next
        while node is not end:
            node.writer, node.flusher = writer, flusher
            if "write" in node.overrides:
                writer = node
            if "flush" in node.overrides:
                flusher = node
            node = node.next
        end.reader, end.completer, end.writer, end.flusher = reader, completer, writer, flusher
