"""If one of these fails, a new release has moved a name: adapt the module that it names."""

import asyncio
import importlib
import inspect
import re
import sys
from asyncio import base_events, selector_events, sslproto, unix_events

import anyio

from loopgroup import _anyio_private
from loopgroup._aio import private

# Names that we call or read, by the class that has them.
WE_USE = {
    "asyncio.SelectorEventLoop": "_check_closed _check_thread _check_callback "
    "_ensure_fd_no_transport _stopping _closed _debug _transports _ready _selector "
    "_current_handle",
    "asyncio.Handle": "_run",
    "asyncio.Server": "_attach _detach _sockets",
    "asyncio.sslproto.SSLProtocol": "_app_transport",
    "asyncio.constants._SendfileMode": "TRY_NATIVE FALLBACK",
    "asyncio.transports._FlowControlMixin": "_protocol_paused",
}
# Names that we supply, which are useless unless the stock code still looks for them.
THEY_USE = (
    "_run_once _add_reader _add_writer _remove_reader _remove_writer _make_socket_transport "
    "_make_ssl_transport _start_tls_compatible _sendfile_compatible _sock _sock_fd _force_close "
    "_make_empty_waiter _reset_empty_waiter _protocol_paused _ready.append get_key "
    "_accept_connection"
)


def source_of(path):
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(module), name, object)
    return "".join(inspect.getsource(cls) for cls in found.__mro__ if "asyncio" in cls.__module__)


def test_asyncios_private_names_have_not_moved():
    moved = [
        f"{path}.{name}"
        for path, names in WE_USE.items()
        for source in [source_of(path)]
        for name in names.split()
        if not re.search(rf"\b{name}\b", source)
    ]
    callers = "".join(map(inspect.getsource, [base_events, selector_events, sslproto, unix_events]))
    moved += [name for name in THEY_USE.split() if not re.search(rf"[.'\"]{name}\b", callers)]
    if not hasattr(base_events, "_format_handle"):
        moved.append("base_events._format_handle")
    for name in ("_make_socket_transport", "_add_reader", "_add_writer"):
        stock = inspect.signature(getattr(asyncio.SelectorEventLoop, name)).parameters
        ours = inspect.signature(getattr(private.AsyncioLoop, name)).parameters
        moved += [f"{name}({parameter})" for parameter in stock if parameter not in ours]
    takes_transport = "transport" in inspect.signature(asyncio.Server._attach).parameters
    if takes_transport != (sys.version_info >= (3, 13)):
        moved.append("Server._attach(transport)")
    assert not moved, f"asyncio has moved {moved}: adapt {private.__name__}"


def test_anyios_private_names_have_not_moved():
    advice = f"anyio has changed: adapt {_anyio_private.__name__}"

    class Marker:
        @staticmethod
        def run(func, args, kwargs, options):
            return "marker"

    bases = []
    assert _anyio_private.register_backend("marker", lambda b: bases.append(b) or Marker), advice
    try:
        assert anyio.run(None, backend="marker") == "marker", advice
    finally:
        del anyio._core._eventloop.loaded_backends["marker"]
    assert list(inspect.signature(bases[0].run).parameters) == list(
        inspect.signature(Marker.run).parameters
    ), advice
    assert list(inspect.signature(bases[0].create_test_runner).parameters) == ["options"], advice
    assert _anyio_private.backend_module("asyncio") == bases[0].__module__, advice

    async def catch_cancellation():
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await anyio.sleep_forever()
            except asyncio.CancelledError as error:
                return error

    assert _anyio_private.is_scope_cancellation(anyio.run(catch_cancellation)), advice
