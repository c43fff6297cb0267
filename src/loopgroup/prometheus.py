"""Group and server statistics as Prometheus metrics. It needs the `prometheus` extra."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

try:
    from prometheus_client import core, registry
except ModuleNotFoundError as missing:
    if missing.name != "prometheus_client":
        raise
    raise ModuleNotFoundError(
        "Prometheus metrics need prometheus-client: pip install 'loopgroup[prometheus]'",
        name="prometheus_client",
    ) from None

from ._group.group import EventLoopGroup
from ._locks import Lock
from ._services.server import Server

__all__ = ["Collector"]

_Gauge = core.GaugeMetricFamily
_Counter = core.CounterMetricFamily
_Table = dict[str, tuple[type[_Gauge] | type[_Counter], str]]

# By the name of the field in the statistics record.
_LOOP_METRICS: _Table = {
    "pending_jobs": (_Gauge, "Jobs that are queued and have not started."),
    "unfinished_jobs": (_Gauge, "Jobs that are queued, waiting for room, or running."),
    "scheduled_jobs": (_Gauge, "Jobs that are waiting for their deadline."),
    "channels": (_Gauge, "Open channels and asyncio stream transports."),
    "turns": (_Counter, "Turns of the loop."),
    "wakeups": (_Counter, "Times that another thread had to wake the loop."),
    "selector_rebuilds": (_Counter, "Times that the loop replaced its selector."),
    "busy_seconds": (_Counter, "Time spent on anything but waiting."),
}
_SERVER_METRICS: _Table = {
    "connections": (_Gauge, "Open connections."),
    "accepted": (_Counter, "Connections accepted."),
    "refused": (_Counter, "Connections closed at once because max_connections were open."),
    "peer_errors": (_Counter, "Connections ended by a reset, a failed handshake or a PeerError."),
    "handler_errors": (_Counter, "Other exceptions from handlers and pipelines."),
}


class Collector(registry.Collector):
    """The statistics of `groups` and of added servers. Register one with each registry.

    They are read at each scrape, on the scraper's thread and without waiting for any loop.
    """

    def __init__(self, *groups: EventLoopGroup) -> None:
        for group in groups:
            if not isinstance(group, EventLoopGroup):
                raise TypeError(
                    f"Collector takes groups, not {type(group).__name__}: "
                    "pass each EventLoopGroup as an argument, and servers to add_server()"
                )
        if len({group.name for group in groups}) < len(groups):
            raise ValueError("a group's name is its label: give each group its own name=")
        self._groups = groups
        self._lock = Lock()
        self._servers: dict[str, Server] = {}  # Any thread, holding _lock.

    def add_server(self, name: str, server: Server) -> None:
        """Report `server` under the label `name`, in place of any that had it. From any thread."""
        if not isinstance(name, str) or not isinstance(server, Server):
            raise TypeError("add_server() takes a name, then the Server that task_status reported")
        with self._lock:
            self._servers[name] = server

    def collect(self) -> Iterator[core.Metric]:
        """What the registry calls."""
        loops = [
            ([group.name, str(index)], record)
            for group in self._groups
            for index, record in enumerate(group.statistics())
        ]
        with self._lock:
            named = list(self._servers.items())
        servers = [([name], server.statistics()) for name, server in named]
        yield from _families("loop", _LOOP_METRICS, ["group", "loop"], loops)
        yield from _families("server", _SERVER_METRICS, ["server"], servers)


def _families(
    subject: str, table: _Table, labels: list[str], rows: Sequence[tuple[list[str], object]]
) -> Iterator[core.Metric]:
    for field, (kind, description) in table.items():
        family = kind(f"loopgroup_{subject}_{field}", description, labels=labels)
        for label_values, record in rows:
            family.add_metric(label_values, getattr(record, field))
        yield family
