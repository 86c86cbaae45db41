import pytest
from fake_runs import spec_of, summary_of

from envusers.core.official_client import OfficialClient
from envusers.core.tally import CallTally


@pytest.mark.parametrize(("sends_pings", "warns"), [(False, True), (True, False)])
def test_silence_stands_for_a_missed_pong_only_in_a_run_that_sends_no_pings(sends_pings, warns):
    calls = CallTally()
    calls.longest_silence_s = 40.001
    clients = {"http://fake": OfficialClient("the client", ping_s=20, pong_s=20)}
    summary = summary_of(spec_of(official_client=sends_pings), calls=[("step", calls)], official_clients=clients)
    assert ("client_would_fail" in [each["code"] for each in summary["findings"]]) == warns
