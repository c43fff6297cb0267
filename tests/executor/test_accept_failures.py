import errno
import socket

import pytest
from support import BACKSTOP, echo, serving, until

from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


class Listener(socket.socket):
    failure = None
    attempts = 0

    def accept(self):
        self.attempts += 1
        if self.failure:
            raise OSError(self.failure, "mocked")
        return super().accept()


@pytest.mark.parametrize("failure", [errno.EACCES, errno.EPERM, errno.EPROTO])
async def test_an_accept_that_keeps_failing_logs_once_and_does_not_spin(make_group, logs, failure):
    clock, listener = ManualClock(), Listener()
    listener.failure = failure
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    async with (
        make_group(1, clock=clock) as group,
        serving(group.serve_socket, echo, listener) as server,
    ):
        with socket.create_connection(server.address, BACKSTOP):
            await until(lambda: listener.attempts)
            await clock.advance(0.3)
            assert listener.attempts <= 4 * 64
            assert len(logs.take("cannot accept")) == 1
            listener.failure = None
            await clock.advance(0.1)
            await until(lambda: server.statistics().accepted)
