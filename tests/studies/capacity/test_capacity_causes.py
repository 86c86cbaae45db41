import pytest

from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.judge import judge
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.search import Trial


def judged(*trials, failed=0, warning=None, **more):
    """Each trial is a number of users, which is negative if it failed."""
    data = CapacityData(search_complete="cut_short" not in more, baseline={"episode": {"ms": {"mean": 5}}}, **more)
    for users in trials:
        data.trials.append(trial := Trial(abs(users), "pass" if users > 0 else "fail", abs(users)))
        data.workloads[trial] = {"turns_mean": 3, "think_mean_s": 1}
        data.summaries[trial] = {
            "episodes": {"failed": failed * (users < 0)},
            "warnings": [{"code": warning, "message": f"The {warning} happened."}] if warning and users < 0 else [],
            "failures": {"timeout": 0},
            "ops": {},
            **{key: [] for key in ("reasons", "thresholds", "failure_rows")},
        }
    return judge(CapacityOptions(max_users=1000, target=100), data)


@pytest.mark.parametrize(
    ("trials", "failed", "warned", "noted"),
    [
        ((16, 32, -64, 32), 1, False, False),
        ((16, 32, -64, -32, 31), 0, False, True),
        ((16, 32, -64, -32, 31), 1, True, False),
        ((16, 32, -64, -32, -24, 16), 0, True, False),
    ],
)
def test_a_size_that_passed_and_then_failed_is_noticed(trials, failed, warned, noted):
    found = judged(*trials, failed=failed)
    assert (any(each["code"] == "capacity_shrank" for each in found.findings), bool(found.details["notes"])) == (
        warned,
        noted,
    )


@pytest.mark.parametrize(
    ("warning", "lost", "limit"),
    [("server_oom_kill", False, "memory"), ("server_throttled", False, "cpu"), ("server_oom_kill", True, "crash")],
)
def test_a_limit_of_the_cgroup_is_named_as_the_cause(warning, lost, limit):
    found = judged(16, 16, -17, warning=warning, server_lost=lost)
    assert found.details["limit"] == limit
    assert f"The {warning} happened." in found.answer


@pytest.mark.parametrize(("trials", "replicas"), [((10, -20), 13), ((10, 20, -20, -20, -11), None), ((10, 20), None)])
def test_a_search_that_was_cut_short_sizes_only_by_a_steady_limit(trials, replicas):
    assert judged(*trials, failed=1, cut_short="it was interrupted").details["replicas"] == replicas
