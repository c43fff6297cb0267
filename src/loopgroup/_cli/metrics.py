"""`--metrics-port`. It needs the `prometheus` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import cast

from .. import prometheus
from .._errors import logger
from .._group.group import EventLoopGroup
from .._services.server import Server

# isort: split
import prometheus_client  # The import above explains its absence.
from prometheus_client.core import Metric
from prometheus_client.registry import REGISTRY, Collector, CollectorRegistry


class ProcessMetrics:
    """Any thread."""

    def __init__(self, group: EventLoopGroup) -> None:
        self._ours = prometheus.Collector(group)

    def add_server(self, server: Server) -> None:
        self._ours.add_server("asgi", server)

    def collect(self) -> list[Metric]:
        """Ours, and those in the default registry, where the app may have put ours too."""
        families = (*REGISTRY.collect(), *self._ours.collect())
        return list({family.name: family for family in families}.values())


def of_workers(scrape: Callable[[], Mapping[int, object]]) -> list[Metric]:
    """What each worker collects, told apart by the label `worker`."""
    answers = scrape()
    merged: dict[str, Metric] = {}
    for slot in sorted(answers):
        for family in cast(list[Metric], answers[slot]):
            samples, family.samples = family.samples, []
            merged.setdefault(family.name, family).samples += [
                sample._replace(labels={**sample.labels, "worker": str(slot)}) for sample in samples
            ]
    return list(merged.values())


class _Source(Collector):
    def __init__(self, collect: Callable[[], list[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> list[Metric]:
        return self._collect()


@contextlib.contextmanager
def exposed(collect: Callable[[], list[Metric]], host: str, port: int) -> Iterator[None]:
    """Answer scrapes on threads of their own, so that a blocked loop can be seen."""
    registry = CollectorRegistry()
    registry.register(_Source(collect))
    try:
        server, thread = prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise ValueError(
            f"cannot serve metrics on {host} port {port}: {error.strerror}; "
            "choose another --metrics-port or --metrics-host"
        ) from None
    with server:
        logger.info("metrics are on %s port %d", server.server_address[0], server.server_port)
        try:
            yield
        finally:
            server.shutdown()
            thread.join()
