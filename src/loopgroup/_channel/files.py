"""Sending a file on a channel. Loop thread only.

With no encoder, the file joins the connection's queue. Otherwise the encoders get one piece each
time that the connection has drained, and later requests wait in the outbox.
"""

from __future__ import annotations

from .._pipeline.context import Chain
from .._socket import sockets
from .._socket.file_region import FileRegion
from .._socket.states import Output
from .outbox import Outbox


def begin(chain: Chain, outbox: Outbox, region: FileRegion) -> None:
    connection = chain.connection
    chain.flush(None)
    if connection.output is not Output.OPEN:
        region.end(connection.error or ConnectionAbortedError("the output was closed"))
    elif chain.has_encoder():
        outbox.file = region
        connection.report_drain()
    else:
        connection.writer.add_region(region)
        connection.follow_up_soon()


def encode_next(chain: Chain, outbox: Outbox) -> None:
    connection, region = chain.connection, outbox.file
    assert region is not None
    if connection.output is not Output.OPEN:
        connection.lost_output = True
        region.end(connection.error or ConnectionAbortedError("the channel was closed"))
        if connection.output is not Output.BROKEN:  # The peer's last bytes may yet be read.
            _reset(chain)
    elif data := region.read():
        try:
            chain.perform_send(data)
        except Exception as error:
            region.failure = error
            region.end(error)
        else:
            region.advance(len(data))
    if region.failure is not None and region.sent:
        connection.abort(region.failure)
    if region.is_done:
        outbox.end_file(chain)


def withdraw(chain: Chain, outbox: Outbox, region: FileRegion) -> None:
    if region.sent:  # What followed would be taken for the rest of it.
        region.end(None)
        chain.connection.writer.discard(None, True)
        chain.connection.lost_output = True
        return _reset(chain)
    chain.connection.withdraw(region)
    if outbox.file is region:
        outbox.end_file(chain)


def _reset(chain: Chain) -> None:
    sockets.reset_on_close(chain.connection.sock)
    chain.connection.abort()
