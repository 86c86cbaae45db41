"""Describes the request bodies of a NeMo Gym resources server, and publishes them as OpenAPI."""

import orjson

from .shop_env import TASK
from .shop_tools import TOOLS, listing
from .validation import Json, object_schema

_TEXT = {"type": "string"}
_LIST = {"type": "array"}


def _output_item(kind: str, fields: Json) -> Json:
    return object_schema({"type": {"enum": [kind]}} | fields)


_OUTPUT_ITEMS = [
    _output_item("function_call", {"call_id": _TEXT, "name": _TEXT, "arguments": _TEXT}),
    _output_item("function_call_output", {"call_id": _TEXT, "output": {"anyOf": [_TEXT, _LIST]}}),
    _output_item("message", {}),
    _output_item("reasoning", {}),
]
SEED = object_schema({}, {"resources_session_id": _TEXT})
VERIFY = object_schema(
    {
        "responses_create_params": object_schema({"input": {"anyOf": [_TEXT, _LIST]}}),
        "response": object_schema(
            {
                "id": _TEXT,
                "created_at": {"type": "number"},
                "model": _TEXT,
                "object": {"enum": ["response"]},
                "output": {"type": "array", "items": {"anyOf": _OUTPUT_ITEMS}},
                "parallel_tool_calls": {"type": "boolean"},
                "tool_choice": {},
                "tools": _LIST,
            }
        ),
    }
)
CLOSE = object_schema(
    {
        "resources_session_id": _TEXT,
        "episode_id": object_schema({"rollout_id": _TEXT}, {"attempt": {"type": "integer"}}),
    },
    strict=True,
)


def openapi() -> Json:
    """Return the document for ``/openapi.json``. As in FastAPI, every schema of a body is a named component."""
    bodies = {"seed_session": SEED, "close_session": CLOSE, "verify": VERIFY}
    bodies |= {name: tool["schema"] for name, tool in TOOLS.items()}
    paths: Json = {}
    components: Json = {}
    for name, body in bodies.items():
        title = name.replace("_", " ").title()
        operation: Json = {"summary": title, "responses": {"200": {"description": "Successful Response"}}}
        if name in TOOLS:
            operation["description"] = TOOLS[name]["description"]
        if body["properties"]:
            schema = orjson.loads(orjson.dumps(body).replace(b"#/$defs/", b"#/components/schemas/"))
            component = f"{title.replace(' ', '')}Request"
            components |= schema.pop("$defs", {}) | {component: schema}
            content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{component}"}}}
            operation["requestBody"] = {"content": content, "required": True}
        paths[f"/{name}"] = {"post": operation}
    tools = [{"type": "function", "strict": False, **tool} for tool in listing("parameters")]
    task = {"responses_create_params": {"input": TASK, "tools": tools}}
    paths["/seed_session"]["post"]["requestBody"]["content"]["application/json"]["example"] = task
    info = {"title": "FastAPI", "version": "0.1.0"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": components}}
