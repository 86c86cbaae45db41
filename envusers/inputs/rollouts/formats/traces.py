"""The `traces.jsonl` of current verifiers and prime-rl, in which messages are the nodes of a tree."""

from collections.abc import Iterator
from dataclasses import replace

from envusers.inputs.rollouts.episodes import LoggedCall
from envusers.inputs.rollouts.formats.calls import CallCollector
from envusers.inputs.rollouts.formats.messages import add_message
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.rollouts.formats.schemas import find_schemas
from envusers.inputs.values import (
    as_key,
    as_number,
    as_object,
    can_be_sent,
    decoded,
    find,
    objects_in,
    seconds_between,
)

_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "compaction_failed")


class TracesReader(Reader):
    name = "verifiers_traces"
    groups_span_files = True

    def recognizes(self, record: Fields) -> bool:
        return "task" in record and isinstance(record.get("traces", record.get("nodes")), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        traces = objects_in(record.get("traces", [record]))
        # An agent that is not trained, such as a judge or a simulated user, is not the policy.
        of_policy = [trace for trace in traces if find(trace, "agent.trainable") is not False]
        for trace in of_policy or traces or [{"ok": False}]:
            model_calls = objects_in(trace.get("calls"))
            episode = _calls_in(trace, model_calls).episode(
                line,
                reset=as_object(find(record, "task.data")) or None,
                reward=_reward(trace),
                group=as_key(find(record, "group.id")),
                cut=record.get("ok") is False
                or trace.get("ok") is False
                or trace.get("stop_condition") in _LIMITS
                or find(model_calls, "-1.finish_reason") == "length",
                duration_s=seconds_between(find(trace, "timing.agent.start"), find(trace, "timing.agent.end")),
            )
            task = episode.reset or {}
            if "use_docker" in task and isinstance(task.get("reset"), dict):
                episode.reset, episode.calls = task["reset"], [_as_openenv_move(call) for call in episode.calls]
            yield Found(episode, trace | record)


def _as_openenv_move(call: LoggedCall) -> LoggedCall:
    """verifiers' OpenEnv taskset sends a reply that is a JSON object, in a code fence or not, as the action."""
    if call.text is None:
        return call
    text = call.text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2].rpartition("\n")[0].strip()
    if isinstance(action := decoded(text), dict) and can_be_sent(action):
        return replace(call, text=None, action=action)
    return replace(call, text=text)


def _calls_in(trace: Fields, model_calls: list[Fields]) -> CallCollector:
    """Collect the calls of all branches in the order that they ran, which is the order of the nodes."""
    calls = CallCollector()
    # A node's own timestamp is set when its turn is stored, so it cannot tell the model's time from the tool's.
    times = {as_key(call.get("node")): as_object(call.get("time")) for call in model_calls}
    nodes = objects_in(trace.get("nodes"))
    for index, node in enumerate(nodes):
        message = as_object(node.get("message"))
        if node.get("sampled"):
            time = times.get(str(index), {})
            calls.think(seconds_between(time.get("start"), time.get("end")))
        if node.get("sampled") or message.get("role") != "assistant":
            add_message(message, calls)
        else:
            calls.begin_turn()
    calls.type_with(lambda: find_schemas(trace.get("tools"), *(node.get("tools") for node in nodes)))
    return calls


def _reward(trace: Fields) -> float | None:
    total = None
    for part in objects_in(list(as_object(trace.get("rewards")).values())):
        score, weight = as_number(part.get("score")), as_number(part.get("weight", 1))
        if score is None or weight is None:
            return None
        total = (total or 0.0) + score * weight
    return as_number(total)
