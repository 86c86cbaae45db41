"""Failure reasons and doubts that have a known cure, which the verdict then names."""

ONE_SESSION = "the server admits only one session"
SESSION_LIMIT = "the server is at its session limit"
ENV_RAISED = "the env raised an exception"
RESET_REFUSED = "the env reported a failed reset"
TOOL_FAILED = "the tool failed inside the server"
UNTRUSTED = "the server's certificate is not trusted"
PORTS_EXHAUSTED = "the generator ran out of local ports"
FILES_EXHAUSTED = "the generator ran out of file descriptors"
SESSION_UNKNOWN = "the server does not know the session"

REMEDIES = {
    ONE_SESSION: "One is OpenEnv's default: pass max_concurrent_envs to create_app, and set "
    "SUPPORTS_CONCURRENT_SESSIONS on the env.",
    SESSION_LIMIT: "Raise the server's limit or lower -u; `envusers capacity` finds how many it holds.",
    ENV_RAISED: "If it raises on actions that its schema allows, give legal ones with --action.",
    TOOL_FAILED: "If it only refuses generated arguments, use --action or --exclude-tools.",
    UNTRUSTED: "Give its authority's certificate with --ca-file.",
    PORTS_EXHAUSTED: "One pair of addresses has about 28,000: add --source-addresses.",
    FILES_EXHAUSTED: "Raise `ulimit -Hn`, or spread the users with --processes.",
    SESSION_UNKNOWN: "It restarted, or a load balancer does not keep sessions on one replica.",
    "HTTP 401": "Put credentials in ENVUSERS_TOKEN or ENVUSERS_HEADERS.",
    "HTTP 403": "Check the path, since OpenEnv answers a wrong one with 403, and ENVUSERS_TOKEN or ENVUSERS_HEADERS.",
    "HTTP 404": "Check the host's path, and that the locustfile speaks this server's protocol: see `envusers check`.",
}
_RESET_REMEDY = "If one session alone fails too, check its reset data: --reset-data replaces the locustfile's."

GUESSED_ACTIONS = (
    "Actions were generated from /schema. An env that only penalises a senseless one does little work for it: "
    "if so, give real ones with --action."
)

GENERATOR_FAULTS = (PORTS_EXHAUSTED, FILES_EXHAUSTED)
"""These say nothing about the server, so they make the run invalid."""


def remedy_for(reason: str, phase: str) -> str:
    """Empty if none is known."""
    return _RESET_REMEDY if phase == "reset" and reason in (ENV_RAISED, RESET_REFUSED) else REMEDIES.get(reason, "")
