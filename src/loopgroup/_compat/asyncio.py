"""Every private name of asyncio's that loopgroup relies on.

asyncio has no public way to change a loop's turn or its transports. The base classes here give
its private hooks plain names, and `bind_hooks` enters a subclass's methods under the private
ones, so that asyncio reaches them with no frame between.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from contextvars import Context
from operator import attrgetter
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from . import log_missing

if TYPE_CHECKING:  # The stubs leave out the private names.
    _Loop: Any
    _SocketWrapper: Any
else:
    from asyncio import SelectorEventLoop as _Loop
    from asyncio.trsock import TransportSocket as _SocketWrapper

C = TypeVar("C", bound=type)

_NO_LOOP = "loopgroup's asyncio loops cannot run"
_NO_SOCKETS = "asyncio's own sockets and pipes cannot be watched"
_UNGUARDED = "some calls from the wrong thread go unnoticed"
_LESS_DEBUG = "debug mode says less"


@functools.cache
def _note_missing(name: str, consequence: str) -> None:
    log_missing("asyncio", name, consequence)


def _probe(owner: object, name: str, consequence: str, fallback: Any = None) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        _note_missing(name, consequence)
        return fallback


def _module(name: str) -> object:
    try:
        return importlib.import_module(f"asyncio.{name}")
    except ImportError:
        return None


def _nothing(*args: object) -> None:
    pass


# ---- Tasks, futures, locks and streams ----


def _running_loop_by_public_name() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = _probe(
    asyncio, "_get_running_loop", "finding the running loop is slower", _running_loop_by_public_name
)
"""This thread's running loop, or None."""

set_running_loop: Callable[[asyncio.AbstractEventLoop | None], None] = _probe(
    asyncio, "_set_running_loop", "an app that runs a loop as it is imported cannot load", _nothing
)


def awaited_by(task: asyncio.Future[Any]) -> tuple[asyncio.Future[Any], ...]:
    """The tasks that wait for this one."""
    # Since Python 3.14, asyncio keeps track of them.
    if sys.version_info < (3, 14):
        return ()
    return tuple(_probe(task, "_asyncio_awaited_by", "a dump shows fewer parents of tasks") or ())


def callbacks_of(future: asyncio.Future[Any]) -> list[tuple[Any, Context]]:
    return list(_probe(future, "_callbacks", "a refused call may wake only one waiter") or ())


def spare_iteration(caller: FrameType) -> None:
    """asyncio's Event and Condition wake their waiters while iterating over them.

    If `caller` is doing that on the wrong thread, the first would leave that line at once, on
    its own thread, and the iteration would fail with the rest unwoken. So they get a copy to leave.
    """
    is_asyncios = caller.f_globals.get("__name__") == "asyncio.locks"
    wakers = ("set", "notify", "_notify")  # Since Python 3.13, notify() calls the last.
    if is_asyncios and caller.f_code.co_name in wakers:
        shared = caller.f_locals["self"]
        if waiters := _probe(shared, "_waiters", "a shared event may wake only one waiter"):
            shared._waiters = waiters.copy()


def unread_by_stream(protocol: object) -> bytearray:
    """The buffer of the StreamReader that this protocol feeds, if it does."""
    if not isinstance(protocol, asyncio.StreamReaderProtocol):
        return bytearray()
    consequence = "start_tls leaves a StreamReader the bytes that it has read ahead"
    reader = _probe(protocol, "_stream_reader", consequence)
    return bytearray() if reader is None else _probe(reader, "_buffer", consequence, bytearray())


# ---- Handles ----

run_handle: Callable[[asyncio.Handle], None] = _probe(
    asyncio.Handle, "_run", "debug mode and signal handlers do not work"
)
describe_handle: Callable[[asyncio.Handle], str] = _probe(
    _module("base_events"), "_format_handle", _LESS_DEBUG, repr
)


def drop_own_frames(handle: asyncio.Handle, count: int) -> None:
    """From the place where debug mode says that it was made."""
    if frames := _probe(handle, "_source_traceback", _LESS_DEBUG):
        del frames[-count:]


# ---- Servers ----

_WAITS_LESS = "Server.wait_closed() does not wait for connections"
_attach = _probe(asyncio.Server, "_attach", _WAITS_LESS)
_detach = _probe(asyncio.Server, "_detach", _WAITS_LESS)


def hold_clients_strongly(server: asyncio.Server) -> None:
    """Its loop does too, until they close. A WeakSet costs a sixth of a short connection."""
    # Since Python 3.13
    if isinstance(clients := getattr(server, "_clients", None), weakref.WeakSet):
        server._clients = set(clients)  # type: ignore[attr-defined]


def attach_to_server(server: asyncio.Server, transport: object) -> Callable[[], None]:
    """Have the server count this connection until the result is called."""
    if _attach is None or _detach is None:
        return _nothing
    arguments = (server, transport) if sys.version_info >= (3, 13) else (server,)
    _attach(*arguments)
    return functools.partial(_detach, *arguments)


# ---- Transports ----

StockDatagramTransport = _probe(
    _module("selector_events"), "_SelectorDatagramTransport", "datagrams are not batched"
)
StockReadPipeTransport = _probe(_module("unix_events"), "_UnixReadPipeTransport", _UNGUARDED)
StockWritePipeTransport = _probe(_module("unix_events"), "_UnixWritePipeTransport", _UNGUARDED)
_SENDFILE = _probe(_module("constants"), "_SendfileMode", "loop.sendfile() does not work")


class DatagramHooks:
    """To go before StockDatagramTransport among a class's bases."""

    read_ready: Callable[[], None]
    before_force_close: Callable[[], None]
    after_close: Callable[[], None]

    def __init_subclass__(cls) -> None:
        if StockDatagramTransport is not None:
            _probe(StockDatagramTransport, "_read_ready", "datagrams are not batched")
        cls._read_ready = cls.read_ready  # type: ignore[attr-defined]

    def _force_close(self, error: BaseException | None) -> None:
        self.before_force_close()
        super()._force_close(error)  # type: ignore[misc]

    def _call_connection_lost(self, error: BaseException | None) -> None:
        try:
            super()._call_connection_lost(error)  # type: ignore[misc]
        finally:
            self.after_close()


class SocketView(_SocketWrapper):  # type: ignore[misc]
    """What get_extra_info("socket") gives. It tells when the program may act on the socket."""

    __slots__ = ("_on_share", "_wrapped")

    def __init__(self, sock: Any, on_share: Callable[[], None]) -> None:
        self._wrapped, self._on_share = sock, on_share
        super().__init__(sock)

    def _shared(self) -> Any:
        self._on_share()
        return self._wrapped

    _sock = property(_shared, _nothing)

    def fileno(self) -> Any:
        return self._shared().fileno()

    def dup(self) -> Any:
        return self._shared().dup()

    def __repr__(self) -> str:
        return repr(_SocketWrapper(self._wrapped))

    # These neither hand the descriptor out nor touch the stream.
    family = property(attrgetter("_wrapped.family"))
    type = property(attrgetter("_wrapped.type"))
    proto = property(attrgetter("_wrapped.proto"))
    getsockname = property(attrgetter("_wrapped.getsockname"))
    getpeername = property(attrgetter("_wrapped.getpeername"))
    getsockopt = property(attrgetter("_wrapped.getsockopt"))
    setsockopt = property(attrgetter("_wrapped.setsockopt"))


class TransportBase(asyncio.Transport):
    """What asyncio's TLS layer and sendfile(), and libraries, look for on a stream transport.

    A subclass supplies the plain names that these lead to.
    """

    _start_tls_compatible = True

    _loop = property(attrgetter("loop"))
    _extra = property(attrgetter("extra"), lambda self, new: setattr(self, "extra", new))
    _sock_fd = property(lambda self: self.get_extra_info("socket").fileno())
    _sock = property(lambda self: self.share_socket())
    _closing = property(lambda self: self.is_closing())
    _paused = property(lambda self: self.is_reading_paused())
    _protocol_paused = property(lambda self: self.is_writing_paused())
    _low_water = property(lambda self: self.get_write_buffer_limits()[0])
    _high_water = property(lambda self: self.get_write_buffer_limits()[1])
    _protocol = property(lambda self: self.get_protocol(), lambda self, new: self.set_protocol(new))

    @property
    def _sendfile_compatible(self: Any) -> Any:
        return _SENDFILE.FALLBACK if self.has_tls else _SENDFILE.TRY_NATIVE

    def _force_close(self: Any, exc: BaseException | None) -> None:
        self.force_close(exc)

    def _fatal_error(
        self: Any, exc: BaseException, message: str = "Fatal error on transport"
    ) -> None:
        self.fail(exc, message)


# ---- The loop ----

# The plain name of each hook, asyncio's name for it, and what is lost if that goes.
_HOOKS = [
    ("watch_reads", "_add_reader", _NO_SOCKETS),
    ("watch_writes", "_add_writer", _NO_SOCKETS),
    ("unwatch_reads", "_remove_reader", _NO_SOCKETS),
    ("unwatch_writes", "_remove_writer", _NO_SOCKETS),
    ("wake", "_write_to_self", "asyncio's own wake-ups may be late"),
    ("start_accepting", "_start_serving", _UNGUARDED),
    ("open_plain", "_make_socket_transport", "some transports are asyncio's own"),
    ("open_tls", "_make_ssl_transport", "TLS transports are asyncio's own"),
    ("open_datagram", "_make_datagram_transport", "datagrams are not batched"),
    ("open_read_pipe", "_make_read_pipe_transport", _UNGUARDED),
    ("open_write_pipe", "_make_write_pipe_transport", _UNGUARDED),
    ("send_file_by_kernel", "_sendfile_native", "loop.sendfile() does not work"),
    ("send_file_by_reading", "_sendfile_fallback", "loop.sendfile() does not work"),
]
_NEEDED_CLASSES = {
    "open_datagram": StockDatagramTransport,
    "open_read_pipe": StockReadPipeTransport,
    "open_write_pipe": StockWritePipeTransport,
}


def bind_hooks(cls: C) -> C:
    """Have asyncio call a LoopBase's plainly named methods in place of its own."""
    for plain, private, consequence in _HOOKS:
        if _probe(_Loop, private, consequence) and _NEEDED_CLASSES.get(plain, True):
            setattr(cls, private, getattr(cls, plain))
    return cls


class _AllTransports(weakref.WeakValueDictionary[int, Any]):
    """Where asyncio looks a descriptor up. Our transports are spared the weak reference."""

    def __init__(self, ours: dict[int, Any]) -> None:
        super().__init__()
        self._ours = ours

    def __getitem__(self, fd: int) -> Any:
        return self._ours.get(fd) or super().__getitem__(fd)

    def get(self, fd: int, default: Any = None) -> Any:
        return self._ours.get(fd) or super().get(fd, default)


class LoopBase(_Loop):  # type: ignore[misc]
    """The stock selector loop, with its turn and its queue of callbacks replaced."""

    # For a hook to fall back on. If asyncio has none, it does not call the hook either.
    stock_start_accepting: Any = getattr(_Loop, "_start_serving", None)
    stock_accept_ready = _probe(_Loop, "_accept_connection", "accepting a connection is slower")
    stock_send_file_by_reading: Any = getattr(_Loop, "_sendfile_fallback", None)

    check_callback = _probe(_Loop, "_check_callback", _LESS_DEBUG, _nothing)
    check_sendfile = _probe(
        _Loop, "_check_sendfile_params", "sendfile's arguments are not checked", _nothing
    )
    check_has_no_transport = _probe(
        _Loop, "_ensure_fd_no_transport", "a socket can be given to two transports", _nothing
    )

    def __init__(self, selector: object, ready: object, run_once: Callable[[], None]) -> None:
        _probe(_Loop, "_run_once", _NO_LOOP)
        self._run_once = run_once
        super().__init__(selector)
        _probe(self, "_ready", "debug mode and signal handlers do not work")
        self._ready = ready
        _probe(self, "_transports", "a socket can be given to two transports")
        self.transports: dict[int, Any] = {}  # Ours, by descriptor, until each has closed.
        self._transports = _AllTransports(self.transports)

    def self_pipe(self) -> tuple[int, Callable[[], None]] | None:
        """The descriptor that carries signals, and the callback that reads it."""
        consequence = "a loop with no sockets polls all the same"
        sock, read = (
            _probe(self, "_ssock", consequence),
            _probe(self, "_read_from_self", consequence),
        )
        return (sock.fileno(), read) if sock and read else None

    def default_executor(self) -> object:
        """A subclass's new_default_executor(), unless another was set. None after its shutdown."""
        try:
            is_shut_down, executor = self._executor_shutdown_called, self._default_executor
        except AttributeError as error:
            _note_missing(str(error.name), "the default executor is asyncio's own")
            return None
        if is_shut_down:
            return None
        if executor is None:
            self.set_default_executor(executor := self.new_default_executor())
        return executor

    def note_current_handle(self, handle: asyncio.Handle | None) -> None:
        """The default exception handler says where it was made."""
        self._current_handle = handle

    def mark_closed(self) -> None:
        """Without closing anything."""
        _probe(self, "_closed", "a forked child may close its parent's loop")
        self._closed = True
