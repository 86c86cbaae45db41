"""The envs of the scorecard."""

from scorecard.case import Case
from scorecard.python_cases import PYTHON_CASES

NEMO_GYM = {
    "Only verifies": """
        arc_agi bunsenbench_chemistry_mcq calendar circle_count equivalence_rule
        format_verification gpqa_diamond graphwalks gui_coordinate hotpotqa_qa imo_gradingbench lc_niah
        math_proof_judgement mcqa mrcr proof_genselect ragtruth ruler spartqa string_match swerl_llm_judge""",
    "Verifies calls": "image_tools single_step_tool_use_with_argument_comparison swe_pivot xlam_fc",
    "Runs tools": """
        circle_click citation_if example_multi_step example_session_state_mgmt example_single_tool_call
        example_tool_call_multireward indirect_prompt_injection math_advanced_calculations math_with_code
        workplace_assistant""",
    "Resets and steps": "blackjack example_multi_turn_gymnasium",
    "Lacks a package or its data": "asr_with_pc wordle",
}
FAULTS = {"asr_with_pc": "No module named 'jiwer'", "wordle": "guesses.txt not found"}
LOGS_OF_OTHER_TASKS = (
    "gpqa_diamond",
    "indirect_prompt_injection",
    "math_advanced_calculations",
    "ruler",
    "workplace_assistant",
)
WHY_REWARDS_DIFFER = {
    "blackjack": "The deck has no seed.",
    "lc_niah": "Given the log's own response, the verifier measures another overlap than the log has.",
    "math_with_code": "The log's verifier cut an answer at its first closing brace.",
    "mcqa": "The log's verifier found no answer in a box that holds the letter and its text.",
}


def python(script: str, *words: str) -> tuple[str, ...]:
    return "{bin}/python", f"{{here}}/servers/{script}.py", "{port}", *words


def nemo_gym(kind: str, name: str) -> Case:
    data = f"{{site}}/resources_servers/{name}/data"
    return Case(
        "NeMo Gym",
        kind,
        name,
        "nemo-gym",
        python("nemo_gym_server", name),
        tasks=f"{data}/example.jsonl",
        rollouts=f"{data}/example_rollouts.jsonl",
        fault=FAULTS.get(name),
        why_rewards_differ=WHY_REWARDS_DIFFER.get(name),
        log_is_of_other_tasks=name in LOGS_OF_OTHER_TASKS,
    )


def mcp(framework: str, packages: str, transport: str, *words: str, fault: str | None = None) -> Case:
    name = "-".join((packages, transport, *words))
    kind = "Broken on purpose" if fault else "Our tools"
    return Case(framework, kind, name, packages, python("mcp_tools", transport, *words), fault=fault)


def everything(transport: str) -> Case:
    server = ("env", "PORT={port}", "{bin}/mcp-server-everything", transport)
    return Case("MCP SDK", "Reference server", f"everything-{transport}", "everything", server)


CASES = [
    *(nemo_gym(kind, name) for kind, names in NEMO_GYM.items() for name in names.split()),
    Case(
        "NeMo Gym",
        "Typed tasks",
        "example_single_tool_call-typed",
        "nemo-gym",
        python("nemo_gym_server", "example_single_tool_call"),
        tasks="{here}/servers/typed_tasks.jsonl",
    ),
    Case(
        "NeMo Gym",
        "Broken on purpose",
        "workplace_assistant-broken",
        "nemo-gym",
        python("nemo_gym_server", "workplace_assistant", "broken"),
        tasks="{site}/resources_servers/workplace_assistant/data/example.jsonl",
        fault="Too many open files",
    ),
    Case("OpenEnv", "Its template", "openenv-init", "openenv", python("openenv_envs", "template")),
    Case("OpenEnv", "Our envs", "openenv-tools", "openenv", python("openenv_envs", "tools")),
    Case("OpenEnv", "Our envs", "openenv-scenarios", "openenv", python("openenv_envs", "scenarios")),
    everything("streamableHttp"),
    everything("sse"),
    mcp("MCP SDK", "mcp1", "http"),
    mcp("MCP SDK", "mcp1", "sse"),
    mcp("MCP SDK", "mcp2", "http"),
    mcp("MCP SDK", "mcp2", "sse"),
    mcp("FastMCP", "fastmcp3", "http"),
    mcp("FastMCP", "fastmcp4", "http"),
    mcp("FastMCP", "fastmcp4", "sse"),
    mcp("FastMCP", "fastmcp4", "http", "tasks"),
    mcp("FastMCP", "fastmcp4", "http", "broken", fault="No space left"),
    Case("ORS", "Our envs", "ors-sdk", "ors", python("ors_env", "ors"), tasks="{here}/servers/ors_tasks.jsonl"),
    Case(
        "ORS",
        "Our envs",
        "openreward",
        "openreward",
        python("ors_env", "openreward"),
        tasks="{here}/servers/ors_tasks.jsonl",
    ),
    Case(
        "ORS",
        "Broken on purpose",
        "openreward-broken",
        "openreward",
        python("ors_env", "openreward", "broken"),
        tasks="{here}/servers/ors_tasks.jsonl",
        fault="the grader is down",
    ),
    Case(
        "SWE-ReX",
        "Its server",
        "swerex-remote",
        "swe-rex",
        ("{bin}/swerex-remote", "--host", "127.0.0.1", "--port", "{port}", "--auth-token", "scorecard"),
    ),
    *PYTHON_CASES,
]
