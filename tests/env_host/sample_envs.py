"""Python envs with known habits and faults. The tests find a line by the comment at its end."""

import asyncio
import ctypes
import os
import random
import re
import signal
import threading
import time
from dataclasses import dataclass
from typing import Literal


class Troubled:
    """Its action says what goes wrong."""

    def reset(self, seed=None):
        print("the env's own output")
        return {"seed": seed, "pid": os.getpid()}

    def step(self, action: str):
        if action == "raise":
            {}["missing"]  # raise
        if action == "exit":
            os._exit(7)  # exit
        if action == "segfault":
            ctypes.string_at(0)  # segfault
        if action == "hang":
            time.sleep(60)  # hang
        if action == "regex":
            re.match(r"(a+)+$", "a" * 60 + "b")  # regex
        if action == "alarm":
            signal.signal(signal.SIGALRM, print)  # alarm
        if action == "sleep":
            time.sleep(0.15)  # sleep
        if action == "loop":
            asyncio.run(asyncio.sleep(0))
        on_main_thread = threading.current_thread() is threading.main_thread()
        return {"main": on_main_thread, "pid": os.getpid()}, 1, action == "end", False, {}


class Waiting:
    async def reset(self):
        return "ready"

    async def step(self, action):
        await asyncio.sleep(action["seconds"])  # await
        return {"reward": 0.5, "done": False}


class Dice:
    thrown = []

    def reset(self, seed=None):
        random.seed(seed)  # seed
        return {}

    def step(self, action: int):
        self.thrown.append(action)
        return {"eyes": random.randint(1, 10**6)}, 0, False, {}


class Maze:
    """It seeds the process-wide generator, but no step draws from it."""

    def reset(self, seed=None):
        random.seed(seed)
        time.sleep(0.002)
        return {"exit": random.randint(1, 4)}

    def step(self, action: int):
        time.sleep(0.002)
        return {}, 0, False, {}


class Shop:
    def __init__(self, price=2):
        self.price, self.items = price, 0

    def reset(self, **row):
        self.budget = row.get("budget", 100)

    def buy(self, item: Literal["tea", "jam"], count: int = 1) -> str:
        if count * self.price > self.budget:
            raise ValueError("That costs too much.")
        self.items += count
        return f"{count} {item}"

    async def look(self) -> dict:
        return {"items": self.items}

    def get_reward(self):
        return self.items


@dataclass
class Move:
    column: int


class Board:
    def reset(self):
        return {}

    def step(self, move: Move):
        return {"column": move.column}, 0, False, {}


def make_board(size=3):
    return Board()


def score(completion, answer):
    """As many real scorers do, this sets a time limit with a signal and gives 0 for any error."""
    try:
        signal.signal(signal.SIGALRM, print)  # score
        return float(completion == answer)
    except Exception:
        return 0.0


class Judged:
    def __init__(self, api_key):
        self.api_key = api_key

    def reset(self):
        return "ready"

    def step(self, action: str):
        raise PermissionError(f"the judge does not know {self.api_key}")
