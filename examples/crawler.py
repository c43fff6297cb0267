"""A crawler with one httpx client on each loop.

    python examples/crawler.py                  # a small site that it serves itself
    python examples/crawler.py URL [URL ...]    # stays on the hosts of these

A host's pages all go to one loop, so they share that loop's pool of connections. The trio
program in the main thread owns the frontier, the deadline and the progress line.
"""

import argparse
import contextlib
import functools
import math
import sys
from dataclasses import dataclass, field
from html.parser import HTMLParser

import httpx
import trio
from anyio.streams.buffered import BufferedByteReceiveStream

import loopgroup

MAX_PAGE_LENGTH = 1_000_000
SITE_HOSTS, SITE_PAGES = 3, 20

# ---- On the loops ----


@dataclass
class Page:
    url: httpx.URL
    links: list[httpx.URL] = field(default_factory=list)
    error: str | None = None


class LinkFinder(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.page = page

    def handle_starttag(self, tag, attrs):
        if tag == "a" and (target := dict(attrs).get("href")):
            self.add(target)

    def add(self, target):
        with contextlib.suppress(httpx.InvalidURL, ValueError):
            self.page.links.append(self.page.url.join(target).copy_with(fragment=None))


async def fetch(clients, url):
    page = Page(url)
    finder = LinkFinder(page)
    try:
        async with clients.get().stream("GET", url) as response:
            if response.has_redirect_location:
                finder.add(response.headers["location"])  # As a link, it cannot leave the hosts.
            elif response.is_error:
                page.error = f"status {response.status_code}"
            elif "html" in response.headers.get("content-type", ""):
                length = 0
                async for text in response.aiter_text():
                    finder.feed(text[: MAX_PAGE_LENGTH - length])
                    if (length := length + len(text)) >= MAX_PAGE_LENGTH:
                        break
    # One bad page must not end the crawl. HTMLParser rejects some markup with an assertion.
    except (httpx.HTTPError, httpx.InvalidURL, AssertionError) as error:
        page.error = repr(error)
    return page


# ---- On the main thread ----


def host_of(url):
    return f"{url.scheme}://{url.netloc.decode()}"


@dataclass
class Progress:
    found: set[httpx.URL] = field(default_factory=set)
    fetched: int = 0
    failed: int = 0

    @property
    def left(self):
        return len(self.found) - self.fetched - self.failed

    def __str__(self):
        return f"{self.fetched} fetched, {self.failed} failed, {self.left} left"


async def crawl(group, roots, options, progress):
    hosts = {host_of(url) for url in roots}
    to_visit, frontier = trio.open_memory_channel(math.inf)  # --max-pages bounds it.

    def discover(urls):
        for url in urls:
            is_new = url not in progress.found and host_of(url) in hosts
            if is_new and len(progress.found) < options.max_pages:
                progress.found.add(url)
                to_visit.send_nowait(url)

    discover(roots)
    # A proxy from the environment could not reach the built-in site.
    new_client = functools.partial(httpx.AsyncClient, trust_env=bool(options.urls))
    async with (
        group.open_per_loop(new_client) as clients,
        group.as_completed(
            functools.partial(fetch, clients), frontier, limit=options.limit, key=host_of
        ) as pages,
    ):
        async for page in pages:
            if page.error is None:
                progress.fetched += 1
            else:
                progress.failed += 1
                print(f"\r{page.url}: {page.error}", file=sys.stderr)
            discover(page.links)
            print(f"\r{progress} ", end="", file=sys.stderr, flush=True)
            if not progress.left:
                to_visit.close()


async def serve_site(group, nursery):
    """Serve pages that link to each other across several ports, and return the first pages."""

    async def answer(stream):
        requests = BufferedByteReceiveStream(stream)
        while True:  # The client's hanging up ends it.
            head = await requests.receive_until(b"\r\n\r\n", 8192)
            path = head.partition(b" /")[2].partition(b" ")[0]
            number = int(path) if path.isdigit() and len(path) < 9 else 0
            children = [n for n in (2 * number + 1, 2 * number + 2) if n < SITE_PAGES]
            body = "".join(f'<a href="{site}/{n}">{n}</a>' for site in sites for n in children)
            await stream.send(
                "HTTP/1.1 200 OK\r\ncontent-type: text/html\r\n"
                f"content-length: {len(body)}\r\n\r\n{body}".encode()
            )

    servers = [await nursery.start(group.serve_tcp, answer) for _ in range(SITE_HOSTS)]
    sites = tuple(f"http://127.0.0.1:{server.port}" for server in servers)
    return [httpx.URL(f"{site}/0") for site in sites]


async def main(options, progress):
    """Return whether the crawl finished before its deadline."""
    async with loopgroup.EventLoopGroup(options.loops) as group, trio.open_nursery() as nursery:
        roots = options.urls or await serve_site(group, nursery)
        with trio.move_on_after(options.deadline) as deadline:
            await crawl(group, roots, options, progress)
        nursery.cancel_scope.cancel()
    return not deadline.cancelled_caught


def web_address(text):
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(raw_path=url.raw_path, fragment=None)  # An empty path is "/".
    raise argparse.ArgumentTypeError(f"give a URL that starts with http:// or https://: {text!r}")


def count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def run():
    parser = argparse.ArgumentParser(description="A crawler with a client on each loop.")
    parser.add_argument("urls", nargs="*", type=web_address, metavar="URL")
    parser.add_argument("--loops", type=count)
    parser.add_argument("--limit", type=count, default=20, help="fetches at once (default: 20)")
    parser.add_argument("--max-pages", type=count, default=500, help="default: 500")
    parser.add_argument("--deadline", type=count, default=30, help="seconds in all (default: 30)")
    options, progress = parser.parse_args(), Progress()
    try:
        ending, status = ("done", 0) if trio.run(main, options, progress) else ("out of time", 1)
    except* KeyboardInterrupt:  # By now every fetch is cancelled and every client closed.
        ending, status = "interrupted", 130
    print(file=sys.stderr)
    print(f"{ending}: {progress}")
    return status


if __name__ == "__main__":
    sys.exit(run())
