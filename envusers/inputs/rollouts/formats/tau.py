"""The results of tau-bench and tau2-bench, in which the policy calls tools and talks to a simulated user."""

from collections.abc import Iterator

from envusers.inputs.rollouts.formats.messages import read_conversation
from envusers.inputs.rollouts.formats.reader import Caveat, Fields, Found, Reader
from envusers.inputs.values import as_key, as_number, as_seconds, find, objects_in

_USER_CALLS = Caveat("The simulated user called tools of its own in {}. Those calls are left out.")


class TauReader(Reader):
    name = "tau_bench"

    def recognizes(self, record: Fields) -> bool:
        return "task_id" in record and isinstance(record.get("traj"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        episode = read_conversation(record["traj"]).episode(
            line,
            reset={"task_id": record["task_id"]},
            reward=as_number(record.get("reward")),
            group=as_key(record["task_id"]),
            cut=find(record, "info.reward_info") is None,
        )
        yield Found(episode, record)


class Tau2Reader(Reader):
    """A record holds all the simulations of a run, or is one of them."""

    name = "tau2_bench"

    def recognizes(self, record: Fields) -> bool:
        first = find(record, "simulations.0") or record
        return find(first, "termination_reason") is not None and isinstance(find(first, "messages"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        for simulation in objects_in(record.get("simulations", [record])):
            messages = objects_in(simulation.get("messages"))
            task_id = simulation.get("task_id")
            episode = read_conversation([each | {"tool_call_id": each.get("id")} for each in messages]).episode(
                line,
                reset=None if task_id is None else {"task_id": task_id},
                reward=as_number(find(simulation, "reward_info.reward")),
                group=as_key(task_id),
                cut=simulation.get("termination_reason") not in ("user_stop", "agent_stop"),
                duration_s=as_seconds(simulation.get("duration")),
            )
            user_calls = any(each.get("role") == "user" and each.get("tool_calls") for each in messages)
            yield Found(episode, simulation, _USER_CALLS if user_calls else None)
