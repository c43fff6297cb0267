"""Every private name of asyncio's that loopgroup relies on.

The stock selector loop keeps DNS, servers, datagrams, pipes, subprocesses and signals.
These overrides give its turn, scheduling and stream transports to a Turn.
"""

from __future__ import annotations

import asyncio
import logging
import selectors
import socket
import sys
import time
from asyncio import base_events, sslproto, trsock
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from .._channel.connection import Connection
from .._channel.opening import open_connection
from .._channel.tls import TlsLayer
from .._errors import logger
from .._selectors.contract import READ, WRITE
from .._turn.callbacks import Handle, new_handle
from .._turn.poller import Poller
from .._turn.turn import Turn
from .transport import SocketTransport

if TYPE_CHECKING:  # The stubs leave out the private names.
    _StockLoop: Any
    _FlowControl: Any
    _SENDFILE: Any
else:
    from asyncio import SelectorEventLoop as _StockLoop
    from asyncio.constants import _SendfileMode as _SENDFILE
    from asyncio.transports import _FlowControlMixin as _FlowControl

_SCHEDULING = ("call_soon", "call_soon_threadsafe", "call_later", "call_at")
_stock_logger = logging.getLogger("asyncio")


class _Transport(SocketTransport, _FlowControl):  # type: ignore[misc]
    """Adds what the stock loop's start_tls() and sendfile() look for."""

    _start_tls_compatible = True

    @property
    def _sendfile_compatible(self) -> Any:
        return _SENDFILE.TRY_NATIVE if self._sink is self._connection else _SENDFILE.FALLBACK

    @property
    def _sock(self) -> Any:
        return self._connection.sock

    @property
    def _sock_fd(self) -> int:
        return self._connection.fd

    @property
    def _protocol_paused(self) -> bool:
        return not self._connection.writable

    @property
    def _loop(self) -> Any:
        return self._face.loop

    def _force_close(self, error: BaseException | None) -> None:
        self._connection.fail(error)

    def _make_empty_waiter(self) -> asyncio.Future[None]:
        connection = self._connection
        empty: asyncio.Future[None] = self._loop.create_future()

        def hand_over() -> None:
            if empty.done():
                return
            if connection.closed:
                empty.set_exception(ConnectionError("Connection is closed by peer"))
            else:
                connection.step_aside()
                empty.set_result(None)

        self._face.write_refusal = "unable to write; sendfile is in progress"
        connection.when_drained(hand_over)
        return empty

    def _reset_empty_waiter(self) -> None:
        self._face.write_refusal = None


class _SelectorStandIn:
    """What stock code expects at `loop._selector`: the reprs of its transports look here."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller

    def get_key(self, fd: int) -> Any:
        return selectors.SelectorKey(fd, fd, self._poller.watches[fd].interest, None)

    def close(self) -> None:
        pass


class _ReadyStandIn:
    """What stock code expects at `loop._ready`. Signals and debug mode add handles here."""

    def __init__(self, loop: AsyncioLoop) -> None:
        self._loop = loop

    def append(self, handle: asyncio.Handle) -> None:
        ours = new_handle(self._loop._run_stock_handle, (handle,), Context())
        self._loop.turn.callbacks.post(ours)

    def clear(self) -> None:
        pass


class _ReadinessHandle(Handle):
    """A reader's or writer's callback. Only the loop's thread cancels one, so it can let go."""

    __slots__ = ()

    def __init__(self, callback: Any, args: tuple[Any, ...], context: Context | None) -> None:
        self.callback = callback
        self.args = args
        self.context = copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self) -> None:
        # The future of a sock_* call holds its handle, and is among the handle's arguments.
        self.is_cancelled = True
        self.callback = None
        self.args = ()


class AsyncioLoop(_StockLoop):  # type: ignore[misc]
    """A complete asyncio loop whose turn is loopgroup's."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.time = turn.now
        # One turn a call: Python runs signal handlers between calls, even if the turn is
        # compiled and calls no Python code.
        self._run_once = turn.run_once
        turn.jobs.report = self.call_exception_handler
        try:
            super().__init__(_SelectorStandIn(turn.poller))
        except BaseException:
            self._closed = True
            turn.close()
            raise
        self._ready = _ReadyStandIn(self)

    # ---- The turn ----

    def run_forever(self) -> None:
        if not self.is_running():
            self.turn.begin(stopping=self._stopping)
        super().run_forever()

    def stop(self) -> None:
        super().stop()
        self.turn.stopping = True

    def close(self) -> None:
        if not self.is_closed():
            super().close()
            self.turn.send_flushed()
            self.turn.close()

    def disown(self) -> None:
        """In a forked child. The epoll set is shared, so closing would deafen the parent."""
        self._closed = True

    # ---- Scheduling ----

    def set_debug(self, enabled: bool) -> None:
        super().set_debug(enabled)
        self.get_debug = bool(enabled).__bool__  # Every new future asks.
        # Bound to the instance, the turn's own methods are reached with no frame between.
        # Debug mode falls back to the class: stock checks, handles and tracebacks.
        for name in _SCHEDULING:
            if enabled:
                self.__dict__.pop(name, None)
            else:
                setattr(self, name, getattr(self.turn.callbacks, name))

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        self._check_closed()
        if self._debug:
            self._check_thread()
            self._check_callback(callback, "call_at")
        stock = asyncio.Handle(callback, args, self, context)
        return self.turn.callbacks.call_at(when, self._run_stock_handle, stock, context=Context())

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def _run_stock_handle(self, handle: asyncio.Handle) -> None:
        if handle.cancelled():
            return
        self._current_handle: asyncio.Handle | None = handle
        began = time.monotonic()
        try:
            handle._run()
        finally:
            self._current_handle = None
        took = time.monotonic() - began
        if self._debug and took >= self.slow_callback_duration:
            culprit = base_events._format_handle(handle)  # type: ignore[attr-defined]
            _stock_logger.warning("Executing %s took %.3f seconds", culprit, took)
        del handle  # A traceback may keep this frame, and would form a cycle with its task.

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if self.turn.handle is None:
            super().default_exception_handler(context)
            return
        details = "".join(
            f"\n{key}: {value!r}"
            for key, value in context.items()
            if key not in ("message", "exception")
        )
        message = context.get("message")
        logger.error(
            "%s: %s%s", self.turn.name, message, details, exc_info=context.get("exception")
        )

    # ---- Readers and writers ----

    def _add_reader(
        self, fd: Any, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self._watch(fd, READ, _ReadinessHandle(callback, args, context))

    def _add_writer(
        self, fd: Any, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self._watch(fd, WRITE, _ReadinessHandle(callback, args, context))

    def _remove_reader(self, fd: Any) -> bool:
        return not self.is_closed() and self.turn.poller.remove_callback(fd, READ)

    def _remove_writer(self, fd: Any) -> bool:
        return not self.is_closed() and self.turn.poller.remove_callback(fd, WRITE)

    def _watch(self, fd: Any, direction: int, handle: Handle) -> Handle:
        self._check_closed()
        self.turn.poller.add_callback(fd, direction, handle)
        return handle

    # ---- Transports ----

    def make_transport(
        self,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        tls: TlsLayer | None = None,
        extra: dict[str, Any] | None = None,
        context: Context | None = None,
    ) -> SocketTransport:
        extra = {**(extra or {}), "socket": trsock.TransportSocket(connection.sock)}
        context = copy_context() if context is None else context
        transport = _Transport(self, connection, protocol, context, extra, tls)
        self._transports[connection.fd] = transport
        return transport

    def _make_socket_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        waiter: asyncio.Future[None] | None = None,
        *,
        extra: dict[str, Any] | None = None,
        server: Any = None,
        context: Context | None = None,
    ) -> SocketTransport:
        self._ensure_fd_no_transport(sock)
        connection = open_connection(self.turn, sock)
        transport = self.make_transport(connection, protocol, None, extra, context)
        if server is not None:
            identity = (transport,) if sys.version_info >= (3, 13) else ()
            transport.watch(lambda: server._detach(*identity))
            try:
                server._attach(*identity)
            except BaseException:  # The server closed while this was being accepted.
                self.turn.connections.discard(connection)
                sock.close()
                raise
        transport.start(waiter)
        return transport

    def _make_ssl_transport(
        self,
        rawsock: socket.socket,
        protocol: asyncio.BaseProtocol,
        sslcontext: Any,
        waiter: Any = None,
        *,
        extra: dict[str, Any] | None = None,
        server: Any = None,
        context: Context | None = None,
        **options: Any,
    ) -> Any:
        tls: Any = sslproto.SSLProtocol(self, protocol, sslcontext, waiter, **options)
        self._make_socket_transport(rawsock, tls, extra=extra, server=server, context=context)
        return tls._app_transport
