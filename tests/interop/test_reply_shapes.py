"""The bundled envs and the real servers give replies of the same shape to the same requests."""

import json

from interop import real_servers
from interop.http_clients import CLOSE, VERIFY, Client, NemoGym, Ors, SweRex
from servers import serve

PROBES = ("/list_environments", "/seed_session", "/is_alive", "/health")
# Tasks and tool schemas differ between envs. The echoes in a verify reply lack the defaults that NeMo Gym fills in.
FREE_FORM = {"task", "tasks", "input_schema", "responses_create_params", "response", "input", "extra_info"}
EXACT = {"ok", "finished", "reward", "mask_sample", "failure_kind", "class_path", "exit_code", "status"}


def shape(value, key=None):
    if key in EXACT:
        return value
    if isinstance(value, dict) and key not in FREE_FORM:
        # pydantic adds `ctx` to some of its errors.
        return {name: shape(item, name) for name, item in value.items() if name != "ctx"}
    if isinstance(value, list) and key not in FREE_FORM:
        return sorted({json.dumps(shape(item), sort_keys=True) for item in value})
    return type(value).__name__


def describe(reply):
    kind = reply.headers["Content-Type"]
    if kind == "application/json":
        body = shape(reply.json)
    else:
        names = [name for name, _ in reply.events]
        body = [names, shape(reply.result) if "end" in names and reply.events[-1][1] else None]
    headers = [name for name in ("Set-Cookie", "Location", "WWW-Authenticate") if name in reply.headers]
    return reply.status, kind, headers, body


def described(replies):
    return {label: describe(reply) for label, reply in replies}


def probes(client):
    return ((path, client.send(path)) for path in PROBES)


def ors_replies(server, env, echo, finish):
    anonymous, session = Client(server), Ors(server, env)
    yield from probes(anonymous)
    for path in ("/tools", f"/{env}/tools", f"/{env}/splits", f"/{env}/prompt", f"/{env}/nothing", "/create"):
        yield path.replace(env, "ENV"), anonymous.send(path)
    for name, body in [
        ("tasks", {"split": "train"}),
        ("tasks", {"split": "nope"}),
        ("num_tasks", {"split": "train"}),
        ("num_tasks", {}),
        ("task", {"split": "train", "index": -1}),
        ("task", {"split": "train", "index": 99}),
        ("task_range", {"split": "train", "start": 1, "stop": None}),
    ]:
        yield f"{name} {body}", anonymous.send(f"/{env}/{name}", body)
    yield "create_session", anonymous.send("/create_session", {})
    yield "ping before create", session.send("/ping", {})
    for body in ({"split": "train"}, {"split": "train", "index": 99}, {"task_spec": {}, "env_name": "x"}, {"seed": 1}):
        yield f"create {body}", session.create(**body)
    yield "create", session.create()
    yield "second create", session.create()
    yield "prompt", session.send(f"/{env}/prompt")
    yield "task_tools", session.send(f"/{env}/task_tools")
    yield "ping", session.send("/ping", {})
    yield "call", (first := session.call(echo[0], text="x" * 5000))
    yield "resumed", session.call("any", first.events[0][1])
    yield "unknown task_id", session.call("any", "nope")
    yield "unknown tool", session.call("nope")
    yield "bad input", session.call(echo[0])
    yield "no input", session.send(f"/{env}/call", {"name": "nope"})
    yield "finish", session.call(finish[0], **finish[1])
    yield "long result", session.call(echo[1], text="x" * 5000)
    yield "delete_session", session.send("/delete_session", {})
    yield "delete", session.close()
    yield "second delete", session.close()
    yield "call after delete", session.call("nope")


def ors_failures(server, env, tool):
    session = Ors(server, env)
    yield "reset", session.reset()
    yield "ping", session.send("/ping", {})
    yield "call", session.call(tool)


def test_ors():
    checkout = ("checkout", {"address": {"street": "", "country": "US"}})
    with real_servers.ors() as real, serve("--env", "ors") as ours:
        expected = described(ors_replies(real, "counter", ("echo", "echo"), ("submit", {})))
        seen = described(ors_replies(ours, "shop", ("save_note", "list_notes"), checkout))
    # The real tool echoes the long text at once, and the shop only when it lists its notes.
    for label in ("call", "resumed"):
        expected[label][3][0].remove("chunk")
    assert seen == expected

    for option, plant in (("--error-rate", "crash_every"), ("--reset-error-rate", "setup_crash_every")):
        with real_servers.ors(**{plant: 1}) as real, serve("--env", "ors", option, 1) as ours:
            expected = described(ors_failures(real, "counter", "get_count"))
            assert described(ors_failures(ours, "shop", "get_cart")) == expected


def nemo_gym_replies(server, solve, refused):
    session = NemoGym(server)
    yield from probes(session)
    yield "root", session.send("/")
    yield "seed", session.reset()
    yield "unknown tool", session.call("nope")
    yield "missing argument", session.call(solve[0])
    yield "refusal", session.send(*refused)
    assert session.call(solve[0], **solve[1]).status == 200
    yield "verify without a response", session.send("/verify", {"responses_create_params": {"input": "hi"}})
    yield "verify without a cookie", NemoGym(server).send("/verify", VERIFY)
    yield "verify", session.verify()
    yield "close without ids", session.send("/close_session", {})
    yield "close", session.close()
    yield "second close", session.send("/close_session", CLOSE)
    yield "verify after close", session.verify()


def test_nemo_gym():
    with real_servers.nemo_gym(mask_every=4) as real:
        expected = described(nemo_gym_replies(real, ("increment_counter", {"count": 1}), ("/refuse", {})))
        crash, masked = describe(NemoGym(real).call("crash")), describe(NemoGym(real).verify())
    with serve("--env", "nemo-gym") as ours:
        refused = ("/check_coupon", {"code": "expired"})
        assert described(nemo_gym_replies(ours, ("add_to_cart", {"product_id": 1}), refused)) == expected
    with serve("--env", "nemo-gym", "--error-rate", 1, "--masked-verify-rate", 1) as ours:
        assert (describe(NemoGym(ours).call("get_cart")), describe(NemoGym(ours).verify())) == (crash, masked)


def swe_rex_replies(server):
    shell = SweRex(server, real_servers.SWE_REX_TOKEN)
    yield "no key", Client(server).send("/is_alive")
    yield "wrong key", SweRex(server, "wrong").send("/is_alive")
    yield from probes(shell)
    yield "run before create", shell.run("true")
    yield "no session_type", shell.send("/create_session", {})
    yield "create", shell.reset()
    yield "second create", shell.reset()
    yield "no action_type", shell.send("/run_in_session", {"command": "true"})
    for line in ("echo hi", "true", "export A='a b'; echo \"$A\" ${B:-c}", "false || echo $?", "nope", "cat nope"):
        yield f"output of {line}", shell.run(line)
    yield "output of an unchecked command", shell.run("echo hi", check="ignore")
    yield "checked failure", shell.run("false", check="raise")
    yield "syntax error", shell.run("echo 'a")
    yield "timeout", shell.run("sleep 30", timeout=0.1)
    yield "interrupt", shell.run("", action_type="bash_interrupt", timeout=5)
    yield "write_file", shell.send("/write_file", {"path": "a.txt", "content": "x"})
    for path in ("a.txt", "nope.txt"):
        yield f"read_file {path}", shell.send("/read_file", {"path": path})
    for body in ({"command": "exit 3", "shell": True}, {"command": "echo hi"}, {"command": ["false"], "check": True}):
        yield f"execute {body}", shell.send("/execute", body)
    yield "exit", shell.run("exit")
    yield "close", shell.close()
    yield "second close", shell.close()
    shell.reset()
    yield "close all", shell.send("/close", {})
    yield "run after close all", shell.run("true")
    yield "create after close all", shell.reset()


def test_swe_rex():
    with real_servers.swe_rex() as real, serve("--env", "swe-rex", "--auth-token", real_servers.SWE_REX_TOKEN) as ours:
        expected, seen = dict(swe_rex_replies(real)), dict(swe_rex_replies(ours))
    assert described(seen.items()) == described(expected.items())
    for label in (label for label in expected if label.startswith("output of")):
        assert seen[label].json == expected[label].json
