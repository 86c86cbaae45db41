import pytest

from envusers.transport.clock import CallClock


@pytest.mark.parametrize(("timeout_s", "pings", "overdue"), [(0, 3, False), (0, 2000, True), (600, 2000, False)])
def test_a_backlog_of_pings_does_not_extend_the_deadline(timeout_s, pings, overdue):
    clock = CallClock()
    clock.begin(timeout_s, in_call=True)
    for _ in range(pings):
        clock.heard_from_server()
    assert clock.overdue is overdue
