import contextlib
import signal
import socket
import sys

from processes import ROOT, Process
from support import BACKSTOP


def crawler(*arguments):
    command = [sys.executable, "-W", "error", "examples/crawler.py", *arguments]
    return Process(command, cwd=ROOT, env={"no_proxy": "*", "NO_PROXY": "*"})


@contextlib.contextmanager
def crawling_by_hand(*arguments):
    """The crawler, and a function that accepts its next request and gives the path."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(BACKSTOP)

        def accept():
            sock = stack.enter_context(listener.accept()[0])
            sock.settimeout(BACKSTOP)
            return sock, sock.recv(65536).split()[1]

        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield stack.enter_context(crawler(url, *arguments)), accept


def answer(sock, status, body=""):
    head = f"HTTP/1.1 {status}\r\ncontent-type: text/html\r\nconnection: close\r\n"
    sock.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())


def test_with_no_url_it_crawls_its_own_site():
    with crawler() as process:
        assert process.finish() == 0, process.output
    assert "1 fetched, 0 failed" in process.output
    assert process.output.endswith("done: 60 fetched, 0 failed, 0 left\n")


def test_ctrl_c_ends_a_crawl_cleanly():
    with crawling_by_hand("--limit", "1") as (process, accept):
        links = ["/", "/a#1", "/a#2", "http://[", "mailto:a@example.invalid", "/b", "/c"]
        answer(accept()[0], "200 OK", "".join(f'<a href="{link}">' for link in links))
        answer(accept()[0], "404 Not Found")
        assert accept()[1] == b"/b"
        process.send_signal(signal.SIGINT)
        assert process.finish() == 130, process.output
    assert process.output.endswith("interrupted: 1 fetched, 1 failed, 2 left\n")
    assert "Traceback" not in process.output
    assert "Warning" not in process.output


def test_the_deadline_ends_a_crawl_that_hangs():
    with crawling_by_hand("--deadline", "1") as (process, _):
        assert process.finish() == 1
    assert process.output == "\nout of time: 0 fetched, 0 failed, 1 left\n"
