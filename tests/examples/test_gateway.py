import contextlib
import socket
import ssl

import pytest
import trustme
from example_servers import connect, listening, read_to_eof
from programs import haproxy
from support import BACKSTOP


@pytest.mark.needs("haproxy")
def test_behind_haproxy_each_name_reaches_its_own_server_and_sigterm_drains(tmp_path):
    authority, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    with contextlib.ExitStack() as stack:
        enter, arguments, targets = stack.enter_context, [], []
        for number, name in enumerate(["a.test", "*.b.test"]):
            pem = tmp_path / f"{number}.pem"
            authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem)
            targets.append(enter(socket.create_server(("127.0.0.1", 0))))
            targets[-1].settimeout(BACKSTOP)
            arguments += ["--site", name, pem, str(targets[-1].getsockname()[1])]
        gateway, port = enter(listening("gateway.py", *arguments))
        front = enter(haproxy(tmp_path, f"127.0.0.1:{port} send-proxy-v2"))

        def visit(name):
            return enter(trusting.wrap_socket(connect(front), server_hostname=name))

        with pytest.raises(ssl.SSLError, match="UNRECOGNIZED_NAME"):
            visit("c.test")
        clients = [visit("a.test"), visit("www.b.test")]
        servers = [enter(target.accept()[0]) for target in targets]
        gateway.terminate()
        assert gateway.stdout.readline() == "draining\n"
        for client, server in zip(clients, servers, strict=True):
            client.sendall(b"up")
            assert server.recv(2) == b"up"
            server.sendall(b"down")
            server.shutdown(socket.SHUT_WR)
            assert read_to_eof(client) == b"down"
            client.unwrap()
            line = gateway.stdout.readline()
            assert line.startswith(str(client.getsockname())) and "2 bytes in, 4 out" in line
        gateway.wait(BACKSTOP)
