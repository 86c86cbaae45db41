"""Reads what a NeMo Gym server's `/openapi.json` says about its routes."""

from typing import Any

import orjson

from envusers.workload.tools import cut_deep_parts

_OWN_ROUTES = frozenset({"seed_session", "close_session", "verify", "aggregate_metrics", "reverify_mode"})
_COMPONENT = "#/components/schemas/"
_SESSION_ID = "resources_session_id"


def read_routes(paths: dict[str, Any], components: Any) -> dict[str, Any]:
    """Return the facts of the server.

    `routes` has the schema of each POST route that may be a tool, and `has_catch_all` says that one route takes any
    name. `typed_seed` is "required", "allowed" or None.
    """
    schemas = components.get("schemas") if isinstance(components, dict) else None
    known = cut_deep_parts(schemas) if isinstance(schemas, dict) else {}
    bodies = {
        path.removeprefix("/"): _body_of(methods["post"])
        for path, methods in cut_deep_parts(paths).items()
        if isinstance(methods, dict) and "post" in methods
    }
    if "seed_session" not in bodies and {"reset", "step"} <= bodies.keys():
        return {"dialect": "gymnasium", "routes": {}, "has_catch_all": True}
    seed = bodies.get("seed_session", {})
    return {
        "routes": {
            name: _with_components(body.get("schema"), known)
            for name, body in bodies.items()
            if name and name not in _OWN_ROUTES and "/" not in name and "{" not in name
        },
        "has_catch_all": any(name.startswith("{") for name in bodies),
        "typed_seed": _typed_seed(_with_components(seed.get("schema"), known)),
        # No route lists a server's tasks, but its document may give an example of one.
        "example_task": seed["example"] if isinstance(seed.get("example"), dict) else None,
        "can_close": "close_session" in bodies,
        "closes_by_cookie": not bodies.get("close_session", {}).get("required"),
    }


def _body_of(operation: Any) -> dict[str, Any]:
    match operation:
        case {"requestBody": {"content": {"application/json": dict(content)}} as body}:
            return {**content, "required": body.get("required")}
    return {}


def _typed_seed(schema: dict[str, Any]) -> str | None:
    models = schema.get("components", {}).get("schemas", {})
    match models.get(str(schema.get("$ref")).removeprefix(_COMPONENT), schema):
        case {"required": list(required)} if _SESSION_ID in required:
            return "required"
    return "allowed" if _SESSION_ID.encode() in orjson.dumps(schema) else None


def _with_components(schema: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Add the components that a schema refers to, directly or not. The document has hundreds of others."""
    if not isinstance(schema, dict):
        return {}
    used: dict[str, Any] = {}
    waiting: list[Any] = [schema]
    while waiting:
        match waiting.pop():
            case dict(part):
                name = str(part.get("$ref")).removeprefix(_COMPONENT)
                if name in known and name not in used:
                    used[name] = known[name]
                    waiting.append(known[name])
                waiting += part.values()
            case list(parts):
                waiting += parts
    return {**schema, "components": {"schemas": used} if used else {}}
