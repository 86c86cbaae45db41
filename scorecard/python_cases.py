"""The Python envs of the scorecard. Those that download words or data, or call a model, are left out."""

from scorecard.case import Case

GYMNASIUM = """
    CartPole-v1 MountainCar-v0 MountainCarContinuous-v0 Pendulum-v1 Acrobot-v1 Blackjack-v1 FrozenLake-v1
    FrozenLake8x8-v1 CliffWalking-v1 CliffWalkingSlippery-v1 Taxi-v4"""
GEM_GAMES = "GuessTheNumber Mastermind Minesweeper FifteenPuzzle Sudoku TowerofHanoi Game2048 Sokoban Crosswords"
# Every seventh data set, in the order of GEM's registry.
GEM_REASONING = """
    ab game_of_life letter_jumble ransom_note string_manipulation arc_agi decimal_arithmetic leg_counting codeio
    rubiks_cube mahjong_puzzle sudoku family_relationships circuit_logic"""
# Every third game, in the order of TextArena's registry.
TEXTARENA = """
    2048-v0 Countdown-v0 FifteenPuzzle-v0 LightsOut-v0 Minesweeper-v0 Secretary-v0 Slitherlink-v0 ThreeCardMonte-v0
    Battleship-v0 Checkers-v0 ColonelBlotto-v0-small GameOfPureStrategy-v0 HighSociety-v0 IteratedPrisonersDilemma-v0
    IteratedStagHunt-v0 MemoryGame-v0 PigDice-v0 SimpleBlindAuction-v0-quick SpiteAndMalice-v0 TicTacToe-v0
    UltimateTicTacToe-v0 WildTicTacToe-v0 Taboo-v0 PublicGoodsGame-v0 ThreePlayerGOPS-v0 SettlersOfCatan-v0
    NewRecruit-v0"""
# These swap the arguments of `set_invalid_move`, so the reward of a game that ends in a bad move is a sentence.
TEXTARENA_FAULTS = dict.fromkeys(("Countdown-v0", "Slitherlink-v0"), "the reward is not a finite number")
OURS = "{here}/python_envs"
SCORERS = {
    "skyrl-gsm8k-score": "skyrl_gym.envs.gsm8k.utils:compute_score",
    "skyrl-aime-score": "skyrl_gym.envs.aime.utils:compute_score",
    "reasoning-gym-score": "reasoning_gym.utils:compute_decimal_reward",
}


def env(framework: str, kind: str, name: str, spec: str, packages: str = "games", **more: object) -> Case:
    target = ("--env", spec, "--env-python", "{bin}/python")
    return Case(framework, kind, name, packages, target=target, **more)  # type: ignore[arg-type]


def verifiers(name: str, packages: str, fault: str | None = None) -> Case:
    kind = "Broken on purpose" if fault else "Our envs"
    return env("verifiers", kind, f"verifiers-{name}", f"verifiers:{OURS}/{name}.py", packages, fault=fault)


PYTHON_CASES = [
    *(env("Gymnasium", "Its envs", f"gymnasium-{name}", f"gymnasium:{name}") for name in GYMNASIUM.split()),
    *(env("GEM", "Games", f"gem-{name}", f"gem:game:{name}-v0-easy") for name in GEM_GAMES.split()),
    *(env("GEM", "reasoning-gym", f"gem-rg-{name}", f"gem:rg:{name}") for name in GEM_REASONING.split()),
    *(
        env("TextArena", "Games", f"textarena-{name}", f"textarena:{name}", fault=TEXTARENA_FAULTS.get(name))
        for name in TEXTARENA.split()
    ),
    *(
        env("SkyRL-Gym", "Its envs", f"skyrl-{name}", f"skyrl:{name}", tasks=f"{OURS}/skyrl_tasks.jsonl")
        for name in ("gsm8k", "gsm8k_multi_turn", "aime")
    ),
    *(env("Python", "Reward functions", name, spec, tasks=f"{OURS}/answers.jsonl") for name, spec in SCORERS.items()),
    env(
        "Python",
        "OpenEnv's async client",
        "openenv-async-client",
        f"{OURS}/openenv_client.py:Echo",
        "openenv",
        server=("{bin}/python", "{here}/servers/openenv_envs.py", "{port}", "template"),
    ),
    verifiers("adding_tools", "verifiers3"),
    verifiers("adding_broken", "verifiers3", "a reward function raised ZeroDivisionError"),
    verifiers("adding_taskset", "verifiers4"),
]
