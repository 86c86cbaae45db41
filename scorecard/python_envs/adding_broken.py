"""An env for verifiers up to 0.3 whose reward function raises, which verifiers scores as 0."""

import adding_tools


def divides_by_zero(answer) -> float:
    return 1 / (len(answer) - len(answer))


def load_environment():
    return adding_tools.load_environment(divides_by_zero)
