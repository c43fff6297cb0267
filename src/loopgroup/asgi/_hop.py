"""`send` and `receive` that may be awaited on any loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from threading import get_ident

from .._loop.event_loop import EventLoop
from .._turn.executor import turn_of
from .._turn.sharing_notes import explain_sharing

Message = dict[str, object]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


def from_any_loop(app: App, loop: EventLoop) -> App:
    """Wrap `app` for the connections of `loop`."""

    async def call(scope: Message, receive: Receive, send: Send) -> None:
        connection = _Connection(loop, receive, send)
        try:
            return await app(scope, connection.receive, connection.send)
        except Exception as error:
            _explain(error)
            raise

    return call


def _explain(error: Exception) -> None:
    notes = len(getattr(error, "__notes__", ()))
    explain_sharing(error)
    if len(getattr(error, "__notes__", ())) > notes:
        error.add_note("With loopgroup asgi --app-per-loop, each loop has its own globals.")


class _Connection:
    """One call of the app. Made on the connection's own loop, and used from any."""

    __slots__ = ("_home", "_loop", "_receive", "_returned", "_send")

    def __init__(self, loop: EventLoop, receive: Receive, send: Send) -> None:
        self._home = get_ident()
        self._loop = loop
        self._receive = receive
        self._send = send
        self._returned: tuple[Message, ...] = ()  # The connection's loop only.

    async def send(self, message: Message) -> None:
        if get_ident() == self._home:
            await self._send(message)
        else:
            await self._loop.run(self.send, message)

    async def receive(self) -> Message:
        if get_ident() != self._home:
            return await self._fetch()
        if self._returned:
            message, self._returned = self._returned[0], self._returned[1:]
            return message
        return await self._receive()

    async def _fetch(self) -> Message:
        taken: list[Message] = []  # The connection's loop writes it while run() waits.

        async def take() -> None:
            taken.append(await self.receive())

        try:
            await self._loop.run(take)
        except BaseException:
            # The cancellation crossed the message on its way here. The next call gets it.
            if taken:
                turn_of(self._loop).jobs.post(self._put_back, taken[0])
            raise
        return taken[0]

    def _put_back(self, message: Message) -> None:
        self._returned += (message,)
