"""A taskset for verifiers 0.4, with a tool server that its rollouts share."""

import verifiers.v1 as vf

__all__ = ["Sums"]


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calculator"

    @vf.tool
    def add(self, first: int, second: int) -> str:
        """Add two numbers."""
        return str(first + second)


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward
    async def is_right(self, trace: vf.Trace) -> float:
        return float(self.data.answer in (trace.last_reply or ""))


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())]

    def load(self):
        tasks = (SumData(idx=n, prompt=f"What is {n} + 3?", answer=str(n + 3)) for n in range(5))
        return [Sum(data, self.config.task) for data in tasks]


if __name__ == "__main__":
    Calculator.run()
