"""A tool env for verifiers up to 0.3."""

import verifiers as vf
from datasets import Dataset


def add(first: int, second: int) -> str:
    """Add two numbers.

    Args:
        first: One number.
        second: The other.
    """
    return str(first + second)


def is_right(completion, answer) -> float:
    return float(answer in (completion[-1]["content"] or ""))


def load_environment(reward=is_right):
    tasks = Dataset.from_list([{"question": f"What is {n} + 3?", "answer": str(n + 3)} for n in range(5)])
    return vf.ToolEnv(dataset=tasks, tools=[add], rubric=vf.Rubric(funcs=[reward]))
