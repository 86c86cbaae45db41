"""A quiz on either ORS server: `ors_env.py PORT ors|openreward [broken]`. It needs the secret `judge_key`."""

import sys

from pydantic import BaseModel

port, package, *broken = sys.argv[1:]
if package == "ors":
    from ors import Environment, Server, TextBlock, ToolOutput, tool

    def terminal(function):
        return function
else:
    from openreward.environments import Environment, Server, TextBlock, ToolOutput, terminal, tool


class Answer(BaseModel):
    answer: str


class Quiz(Environment):
    def __init__(self, task_spec, secrets):
        super().__init__(task_spec)
        self.judge_key = secrets["judge_key"]

    @classmethod
    def list_splits(cls):
        return ["train"]

    @classmethod
    def list_tasks(cls, split):
        return [{"question": "What is 6 times 7?", "answer": "42"}]

    def get_prompt(self):
        return [TextBlock(text=self.task_spec["question"])]

    @tool
    async def hint(self) -> ToolOutput:
        """Get a hint."""
        return ToolOutput(blocks=[TextBlock(text="It is a whole number.")])

    @terminal
    @tool
    async def grade(self, given: Answer) -> ToolOutput:
        """Grade the answer."""
        if broken:
            raise ConnectionError("the grader is down")
        return ToolOutput(blocks=[], reward=float(self.task_spec["answer"] in given.answer), finished=True)


Server([Quiz]).run(host="127.0.0.1", port=int(port))
