"""The sentences about a run that the console, the web UI and the report have in common."""

from collections.abc import Iterable, Iterator, Sequence

from envusers.analysis.replay import reranking_in_words
from envusers.core.finding_codes import CODES
from envusers.core.findings import Finding, label_of
from envusers.core.records import OUTCOMES
from envusers.core.results import ErrorRow, FailureExample, FailureRow, Figures, ReplaySummary, RunDescription, Summary
from envusers.core.text import counted, duration, elapsed, listed

_SMALL_FAILURE_RATE = 0.01
_EPISODES_FOR_A_SMALL_RATE = 300
_NAMED_STEPS = 6
_NAMED_TOOLS = 3
_BLAMED = {"agent": "blamed on the agent", "server": "blamed on the server", "unclear": "with the blame unclear"}


def describe_hosts(hosts: Iterable[str], *, bundled: bool) -> str:
    """Name the servers under test, and say so if one is the bundled server."""
    names = listed(list(dict.fromkeys(hosts)) or ["no server"])
    return f"the bundled demo server at {names}" if bundled else names


def describe_target(description: RunDescription) -> str:
    hosts = (host for user in description["users"] for host in user["hosts"])
    return describe_hosts(hosts, bundled=description["bundled_server"])


def headline(summary: Summary) -> str:
    """Say in a few words what decided the verdict."""
    return _decided_by(summary) + (" (the run was stopped early)" if summary["stopped_early"] else "")


def _decided_by(summary: Summary) -> str:
    episodes, missed = summary["episodes"], [each["threshold"] for each in summary["thresholds"] if not each["passed"]]
    if summary["verdict"] == "invalid":
        return "This run cannot judge the server"
    if summary["verdict"] == "pass":
        failed = f"{episodes['failed']:,}" if episodes["failed"] else "none"
        return f"{counted(episodes['ok'], 'episode')} succeeded and {failed} failed"
    match summary["findings"][0]["code"]:
        case "episodes_failed" | "run_failed" if episodes["failed"]:
            return f"{episodes['failed']:,} of {counted(episodes['started'], 'episode')} failed"
        case "threshold_missed" | "run_failed" if missed:
            return f"{len(missed)} thresholds were not met" if missed[1:] else f"The threshold {missed[0]} was not met"
        case "run_failed":
            return "The run failed, although no episode did"
        case code:
            return CODES[code].meaning.removesuffix(".")


def explain_pass(summary: Summary) -> Iterator[str]:
    """Say what a pass shows and what it does not. Any other verdict is explained by its findings."""
    if summary["verdict"] != "pass":
        return
    episodes, bound = summary["episodes"], summary["rates"]["fail_ratio_ruled_out"]
    if episodes["failed"]:
        yield f"{counted(episodes['failed'], 'episode')} failed, which your options allow."
    elif bound is None:
        yield "No episode failed, but none was played to its end either."
    elif bound <= _SMALL_FAILURE_RATE:
        yield f"No episode failed, so the server's failure rate is below {bound * 100:.2g}% (with 95% confidence)."
    else:
        yield (
            f"No episode failed, but {episodes['ok']:,} {'is' if episodes['ok'] == 1 else 'are'} too few to reveal "
            f"rare failures. It takes {_EPISODES_FOR_A_SMALL_RATE} to show a failure rate below 1%."
        )
    if not summary["thresholds"]:
        yield "Speed was not judged, because no threshold was set."
    elif all(threshold["passed"] for threshold in summary["thresholds"]):
        yield "Every threshold was met."


def describe_finding(found: Finding) -> str:
    return f"{label_of(found)}: {found['message']} {found['remedy']}".rstrip()


def describe_outcomes(episodes: dict[str, int]) -> str:
    """List the outcomes that occurred, such as "9 ok, 3 failed"."""
    return ", ".join(f"{episodes[outcome]:,} {outcome}" for outcome in OUTCOMES if episodes[outcome]) or "none ended"


def describe_cause(cause: FailureRow) -> str:
    """Say how many episodes failed for this cause, where and when."""
    failed = f"{counted(cause['count'], 'episode')} failed in {cause['phase']}"
    if cause["first_s"] is None or cause["last_s"] is None:
        return failed
    first, last = elapsed(cause["first_s"]), elapsed(cause["last_s"])
    when = f"at {first}" if first == last else f"between {first} and {last}"
    if cause["rl_steps"]:
        when += f", in RL step{'s' * (cause['rl_step_count'] > 1)} {describe_steps(cause)}"
    return f"{failed} {when}"


def describe_steps(cause: FailureRow) -> str:
    """List the RL steps in which this cause occurred, such as "1, 2 and 5"."""
    names = [str(step) for step in cause["rl_steps"][:_NAMED_STEPS]]
    if more := cause["rl_step_count"] - len(names):
        names.append(f"{more:,} more")
    return listed(names)


def describe_example(example: FailureExample, *, with_host: bool) -> str:
    """Say which episode got a message, and how many more got one like it."""
    words = f"Episode {example['index']}" + (f" ({example['scenario']})" if example["scenario"] else "")
    words += f" on {example['host']}" if with_host and example["host"] else ""
    words += f" at turn {example['turn']}" if example["turn"] else ""
    return words + (f", and {example['count'] - 1:,} more like it" if example["count"] > 1 else "")


def group_errors(errors: Sequence[ErrorRow]) -> list[list[ErrorRow]]:
    """Put together the errors that were judged alike and that one option overrides, such as one crash in many tools."""
    groups: dict[tuple[str, str, str], list[ErrorRow]] = {}
    for error in errors:
        groups.setdefault((error["op"], error["evidence"], error["override"] or error["words"]), []).append(error)
    return sorted(groups.values(), key=lambda group: -sum(error["count"] for error in group))


def describe_errors(group: Sequence[ErrorRow]) -> str:
    """Say how many calls got one of these errors, and whom we blamed."""
    tools = list(dict.fromkeys(error["tool"] for error in group if error["tool"]))
    where = f"{len(tools)} tools" if len(tools) > _NAMED_TOOLS else listed(tools or [group[0]["op"]])
    calls = counted(sum(error["count"] for error in group), "call")
    return f"{calls} to {where}, {_BLAMED[group[0]['blamed']]}"


def describe_override(error: ErrorRow) -> str:
    other = "agent" if error["blamed"] == "server" else "server"
    return f"To blame the {other}, add"


def describe_step_cost(cost: Figures) -> str:
    wall, ideal, env = (duration(cost[f"{name}_mean_s"] * 1000) for name in ("wall", "ideal", "env_cost"))
    words = f"The env adds {env} ({cost['overhead'] or 0:.1%}) to a step of {wall}. Think time alone takes {ideal}."
    if cost["gpus"]:
        hours, gpus = cost["idle_gpu_hours_per_1000_steps"], counted(cost["gpus"], "GPU")
        words += f" Waiting for the env costs {hours:,.1f} idle GPU-hours per 1,000 steps on {gpus}."
    return words


def describe_arrivals(arrivals: Figures) -> str:
    return (
        f"{arrivals['offered']:,} offered; {arrivals['missed']:,} found no free user, and "
        f"{arrivals['never_started']:,} never started. The wait for a user had a p99 of "
        f"{duration(arrivals['late_ms']['p99'])}."
    )


def describe_groups(summary: Summary) -> str:
    groups, all_zero = summary["groups"], summary["groups_all_zero"]
    assert groups is not None
    words = f"{groups['damaged']:,} of {counted(groups['count'], 'group')} had a failed episode."
    return words if all_zero is None else f"{words} In {all_zero:,}, every return was zero."


def describe_replay(replay: ReplaySummary) -> str:
    if not replay["compared"]:
        return "No episode's reward could be compared with its log."
    words = f"{replay['mismatched']:,} of {counted(replay['compared'], 'episode')} got another reward than in the log."
    return f"{words} {reranking_in_words(replay)}".rstrip()
