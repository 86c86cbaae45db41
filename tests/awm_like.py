"""A small server like Agent World Model, whose tools have names that are hard to quote."""

import contextlib
import json
import threading

from websockets.sync.server import serve as serve_websockets

SCENARIO = "it's a $shop"
HOSTILE = ['"); raise SystemExit("', "a\nb", "a b", "a-b", "'\"\\", "class", "\u2028\U0001f600", "=1+1", "<script>"]


WIPE = {"name": "wipe", "annotations": {"destructiveHint": True}}


@contextlib.contextmanager
def awm_like(called):
    """Like Agent World Model, it resets only with a scenario."""

    def observe(kind, data):
        if kind == "reset":
            if data.get("scenario") == SCENARIO:
                return {"reward_type": "reset_ok"}
            return {"reward_type": "reset_error", "error": "Parameter 'scenario' is required"}
        if data["type"] == "list_tools":
            return {"tools": [{"name": name, "input_schema": {"type": "object"}} for name in HOSTILE] + [WIPE]}
        called.add(data["tool_name"])
        if data["tool_name"] == "class":
            return {"reward_type": "invalid_args", "error": "Input validation error"}
        return {"reward_type": "tool_call_ok", "scenarios": [{"name": SCENARIO}]}

    def session(connection):
        for message in map(json.loads, connection):
            if (kind := message["type"]) == "close":
                return
            data = {"step_count": 0} if kind == "state" else {"observation": observe(kind, message["data"])}
            connection.send(json.dumps({"type": "state" if kind == "state" else "observation", "data": data}))

    def schema(connection, request):
        schemas = {"action": {"properties": {"tool_name": {}}}, "observation": {"properties": {"scenarios": {}}}}
        return connection.respond(200, json.dumps(schemas)) if request.path == "/schema" else None

    with serve_websockets(session, "127.0.0.1", 0, process_request=schema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
