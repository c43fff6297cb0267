"""Certificates, and a TLS peer whose every record the test decides when to send."""

import functools
import ssl

import trustme

AUTHORITY = trustme.CA()


def server_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _certificate().configure_cert(context)
    return context


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    return context


@functools.cache
def _certificate():
    return AUTHORITY.issue_cert("127.0.0.1")


class TlsPeer:
    """On a blocking socket. What `session` produces stays in `outgoing` until it is sent."""

    def __init__(self, sock, context=None, *, server_side=False):
        self.sock = sock
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = context or (server_context() if server_side else client_context())
        name = None if server_side else "127.0.0.1"
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_side, name)

    def until_done(self, call, *args):
        while True:
            try:
                return call(*args)
            except ssl.SSLWantReadError:
                self.flush()
                records = self.sock.recv(65536)
                self.incoming.write(records) if records else self.incoming.write_eof()

    def flush(self):
        if self.outgoing.pending:
            self.sock.sendall(self.outgoing.read())

    def hello(self):
        try:
            self.session.do_handshake()
        except ssl.SSLWantReadError:
            return self.outgoing.read()

    def shake_hands(self):
        self.until_done(self.session.do_handshake)
        self.flush()
        return self

    def sendall(self, data):
        self.session.write(data)
        self.flush()

    def recv(self, size):
        """Empty only after close_notify."""
        try:
            return self.until_done(self.session.read, size)
        except ssl.SSLZeroReturnError:
            return b""

    def say_goodbye(self):
        try:
            self.session.unwrap()
        except ssl.SSLWantReadError:
            pass
        self.flush()
