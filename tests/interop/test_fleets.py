import pytest
from interop import fleets
from running import think, turns

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.servers.server import open_server

KINDS = pytest.mark.parametrize("kind", ["nginx", "haproxy"])


@pytest.fixture(scope="module")
def fleet():
    """Three quick replicas of 16 sessions, and one that is 400 ms slower."""
    with fleets.replicas(0, 0, 0, 0.4) as processes:
        yield processes


def found(run):
    return {each["code"]: each for each in run.summary["findings"]}


def pages(addresses):
    return [f"--server-metrics={address}" for address in addresses]


@KINDS
def test_the_slow_replica_is_named_and_each_has_its_memory(cli, fleet, kind):
    with fleets.balancer(kind, fleet) as host:
        run = cli.run("--host", host, "-u", 24, *turns(3), *think(0.1), *pages(fleet))
        with open_server(Settings(), host) as server:
            assert server.fleet.count == 4
    rows, slow = {row["name"]: row for row in run.summary["by_replica"]}, list(fleet)[3]
    assert rows.keys() == fleet.keys() and {row["episodes"] for row in rows.values()} == {6}
    assert all(row["memory_bytes"] > 50e6 for row in rows.values()) and rows[slow]["turn_p50_ms"] > 400
    assert [each["data"]["about"] for each in run.summary["findings"] if "replica" in each["code"]] == [slow]
    assert slow in run.output and slow in (run.out / "report.html").read_text()


@KINDS
def test_a_hash_of_the_clients_address_is_blamed_and_not_the_session_limit(cli, fleet, kind):
    with fleets.balancer(kind, list(fleet)[:3], by_client=True) as host:
        run = cli.run("--host", host, "-u", 48, "--hold", *turns(1), *think(0), *("--replicas", 3) * (kind == "nginx"))
        with open_server(Settings(), host) as server:
            assert server.fleet.count is None and "give --replicas" in server.fleet.why
    assert ("2 replicas got no session" if kind == "nginx" else "sent every session to") in found(run)["uneven_spread"][
        "message"
    ]
    assert "max_concurrent_envs" not in run.words


def test_a_page_behind_a_balancer_is_refused(fleet):
    with fleets.balancer("nginx", fleet) as host, pytest.raises(SetupError, match="several processes answer there"):
        open_server(Settings(server_metrics=[f"{host}/metrics/"]), host)


def test_a_replica_that_dies_is_named_by_its_header_and_by_prometheus(cli, fleet):
    addresses, options = list(fleet)[2::-1], ("-u", 12, "--rl-steps", 3, *turns(4), *think(0.5))
    pods = {f"env-{number}": fleet[address].pid for number, address in enumerate(addresses)}
    with (
        fleets.balancer("nginx", addresses) as nginx,
        fleets.balancer("haproxy", addresses) as haproxy,
        fleets.prometheus(pods) as url,
    ):
        for selector, message in (('pod="other"', "has no container_memory_rss"), ("pod=env", "refused the query")):
            with pytest.raises(SetupError, match=message):
                open_server(Settings(prometheus=url, prometheus_selector=selector), nginx)
        with open_server(Settings(prometheus=url, prometheus_selector='{namespace="rl"}'), nginx) as server:
            total = server.sample(fresh=True).memory_bytes
            by_pages = open_server(Settings(server_metrics=addresses), nginx).sample().memory_bytes
            assert total == pytest.approx(by_pages, rel=0.05) and server.spare_bytes() > 1e9
            assert dict(server.sources.addresses())["env-2"] == "127.0.0.2"
        watched = ("--prometheus", url, "--prometheus-selector", 'namespace="rl"')
        runs = [cli.start("--host", nginx, *options), cli.start("--host", haproxy, *options, *watched)]
        for run in runs:
            run.wait_for_row(lambda row: row["sessions"] == 12)
        fleet[addresses[0]].kill()
        lost = [
            {each["data"]["about"] for each in run.wait().summary["findings"] if each["code"] == "replica_lost"}
            for run in runs
        ]
    assert lost == [{addresses[0]}, {addresses[0], "env-0"}]
