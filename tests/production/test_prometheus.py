import dataclasses

import anyio
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import echo, parked, serving

import loopgroup
from loopgroup.prometheus import Collector


def scrape(collector):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(collector)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_a_scrape_does_not_wait_for_a_blocked_loop(make_group):
    first, second = make_group(2, name="a"), make_group(1, name="b")
    with parked(first.loops[1]):
        first.loops[1].execute(int)
        samples = scrape(Collector(first, second))
    pending = {key[1:]: n for key, n in samples.items() if key[0] == "loopgroup_loop_pending_jobs"}
    assert pending == {("a", "0"): 0, ("a", "1"): 1, ("b", "0"): 0}


@pytest.mark.anyio
async def test_a_server_is_reported_under_its_name_whatever_that_holds(group):
    collector, name = Collector(), 'a"} 1\nb'
    async with serving(group.serve_tcp, echo) as old, serving(group.serve_tcp, echo) as server:
        collector.add_server(name, old)
        collector.add_server(name, server)
        async with await anyio.connect_tcp("127.0.0.1", server.port) as stream:
            await stream.send(b"x")
            await stream.receive()
            samples = scrape(collector)
    assert samples["loopgroup_server_connections", name] == 1
    assert samples["loopgroup_server_accepted_total", name] == 1


def test_every_statistic_has_a_metric():
    records = {"loop": loopgroup.LoopStatistics, "server": loopgroup.ServerStatistics}
    assert {family.name for family in Collector().collect()} == {
        f"loopgroup_{subject}_{field.name}"
        for subject, record in records.items()
        for field in dataclasses.fields(record)
        if field.name != "name"
    }


def test_a_collector_refuses_what_it_cannot_label(make_group):
    with pytest.raises(ValueError, match="its own name"):
        Collector(make_group(), make_group())
    with pytest.raises(TypeError, match="takes groups, not list"):
        Collector([make_group()])
    with pytest.raises(TypeError, match="takes a name, then"):
        Collector().add_server("http", None)
