"""A library's own server on every loop, behind one service."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

import outcome

from .._interrupts import protected
from .._loop.current import current_loop
from .._loop.event_loop import EventLoop
from .._selectors.contract import Addresses
from .._services.library_server import LibraryServer, OpenServer
from .._services.options import ServeOptions
from .._services.server import Server
from .._services.service import Service
from .._services.shared_listener import SharedListener
from .._services.socket_options import SocketOption, apply_again
from .._socket import sockets
from .._turn.executor import load_of, turn_of
from .._turn.job import Job
from .nursery import Nursery


class PerLoopService:
    """The `Library` of a service. Its fields are set before any loop has it."""

    def __init__(
        self,
        loops: Sequence[EventLoop],
        choose: Callable[[], EventLoop],
        max_connections: int | None,
        socket_options: tuple[SocketOption, ...],
    ) -> None:
        self._loops = loops
        self._choose = choose
        self.options = ServeOptions(
            library=self, max_connections=max_connections, socket_options=socket_options
        )
        # For each listener, its servers in the order of the loops.
        self._servers: dict[SharedListener, list[LibraryServer]] = {}

    @protected
    async def serve(
        self,
        open_server: OpenServer,
        socks: list[socket.socket],
        backlog: int | None,
        on_started: Callable[[Server], object],
    ) -> None:
        with contextlib.ExitStack() as at_end:
            for sock in socks:
                at_end.callback(sockets.release, sockets.claim(sock), sock)
                at_end.enter_context(sock)
            service = Service(socks, self.options, self._loops, self._choose, self._choose())
            self._service = service
            for sock in socks:
                listener = SharedListener(sock, backlog, len(self._loops))
                at_end.callback(listener.close)
                self._servers[listener] = [
                    LibraryServer(loop, listener, open_server, service) for loop in self._loops
                ]
            servers = [server for row in self._servers.values() for server in row]
            service.dependents += servers

            def start() -> None:
                for sock, listener in zip(socks, self._servers, strict=True):
                    listener.when_placed(functools.partial(service.accept_from, sock))
                on_started(Server(service))

            async with Nursery(wraps_lone_error=False) as nursery:
                for server in servers:
                    _launch(server, nursery)
                for server in servers:
                    await server.entered.wait()
                await service.serve(start)

    # ---- For the service ----

    def open(self, sock: socket.socket, addresses: Addresses) -> None:
        servers = self._servers[self._listener_of(sock, addresses)]
        server = servers[current_loop().index]
        if server.takes_clients():
            apply_again(sock, self.options.socket_options)
            return server.open(sock, addresses)
        # This loop's server has yet to begin, or the library has closed it.
        others = [other.loop for other in servers if other.takes_clients()]
        if not (others and turn_of(min(others, key=load_of)).jobs.post(self.open, sock, addresses)):
            sock.close()
            self._service.registry.leave(None, False)
            self._service.stop_accepting()

    def before_last_accept(self) -> None:
        for listener in self._servers:
            listener.hold_off_clients()

    def after_last_accept(self) -> None:
        for listener, servers in self._servers.items():
            listener.shut_if_placed()
            for server in servers:
                server.note_last_accept()

    def _listener_of(self, sock: socket.socket, addresses: Addresses) -> SharedListener:
        """The one with the connection's own address, or else its family's wildcard."""
        if len(self._servers) == 1:
            return next(iter(self._servers))
        host = addresses[0] and addresses[0][0]
        return max(self._servers, key=lambda each: (each.host == host, each.family == sock.family))


def _launch(server: LibraryServer, nursery: Nursery) -> None:
    def on_end(job: Job) -> None:
        server.note_left()
        has_failed = isinstance(job.ending, outcome.Error)
        if not (server.entered.is_set() or has_failed or nursery.is_cancelled):
            nursery.fail(CancelledError(f"open_server was cancelled on {server.loop.name}"))
        nursery.release(job)

    job = Job(turn_of(server.loop).jobs, server.run, ())
    job.on_end = on_end
    nursery.launch(server.loop, job, is_starting=False)
