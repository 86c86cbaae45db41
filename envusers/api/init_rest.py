"""Writes a client and a user for a server with a REST API of its own, from the routes in its OpenAPI document."""

import random
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from envusers.api.python_source import literal, user_attributes
from envusers.inputs.openapi import EnvRoutes, Field, Route, has_free_body, id_rank
from envusers.inputs.values import as_list, as_object
from envusers.workload.schema_values import Unsatisfiable, generate

GUESS = "# GUESS:"
_LONGEST_SCHEMA = 1500
_ID = "self.session_id"
_USUAL_ID = Field("session_id", "body", {"type": "string"}, True)
_REWARD_KEYS = ("reward", "score")
_DONE_KEYS = ("done", "terminated", "truncated", "finished", "is_done", "game_over")
_HELPERS = '''
    def send(self, *request, **options):
        """Make a request that must succeed. Some servers report an error in a reply with the status 200."""
        response = self.request(*request, **options).check()
        result = as_object(response.json() if response.body else {})
        if result.get("error"):
            raise EnvFailure("server_error", "the reply reports an error", response.text)
        return result


def as_object(value):
    return value if isinstance(value, dict) else {"value": value}
'''


def write_rest_locustfile(routes: EnvRoutes, host: str | None, rows: list[dict[str, Any]]) -> str:
    """Return the source. Text from the server appears only in literals, apart from the plain paths of routes."""
    client = _ClientSource(routes)
    methods = "\n".join(f"    {line}" if line else "" for line in client.lines())
    modules = {"uuid4(": "from uuid import uuid4", "quote(": "from urllib.parse import quote"}
    imports = sorted(line for use, line in modules.items() if use in methods)
    return "\n".join(
        [
            '"""A client and a user for a REST API, written from its /openapi.json. Check each line marked GUESS."""',
            "",
            *imports,
            *[""] * bool(imports),
            "from envusers import EnvFailure, EnvUser, HttpClient, Reply, ReportedError, task, uniform",
            "",
            "",
            "class RestClient(HttpClient):",
            methods,
            _HELPERS,
            "",
            "class Agent(EnvUser):",
            "    client_class = RestClient",
            *user_attributes(host, rows),
            "",
            "    @task",
            "    def play(self):",
            f"        {GUESS} generated actions may cost the env less than real ones. Give those with --action.",
            "        self.env.act()  # self.env.step({...}) sends an action of your own.",
            "",
        ]
    )


class _ClientSource:
    """The lines of the client's class."""

    def __init__(self, routes: EnvRoutes) -> None:
        self._routes = routes
        self._starts = [route for route in (routes.create, routes.reset) if route]
        self._session = routes.step.id_field
        if self._session is None and has_free_body(routes.step) and routes.create:
            self._session = Field(_id_key(routes.create.reply, _USUAL_ID) or _USUAL_ID.name, "body", {}, True)

    def lines(self) -> Iterator[str]:
        yield f"{GUESS} the routes were chosen by their names."
        yield from ("session_id = None", "", "def read_facts(self):")
        yield from (f"    {line}" for line in self._facts())
        for heading, body in (
            ("def reset(self, data):", self._reset()),
            ("def step(self, action):", self._step()),
        ):
            yield from ("", heading, *(f"    {line}" for line in body))
        yield ""
        if (close := self._routes.close) is None or self._session is None:
            yield f"{GUESS} no route closes a session, so the server must free it by itself. If one does, add close()."
        else:
            yield "def close(self):  # This is tried after a failure too, so the session may not exist."
            yield f"    if {_ID} is not None:"
            yield from (f"        {line}" for line in self._guessed_values(close))
            yield f"        self.send({self._request(close, None)})"

    def _reset(self) -> Iterator[str]:
        session, first = self._session, next(iter(self._starts), None)
        given = first.field_like(session) if first else None
        is_ours = first is None or (given is not None and given.required)
        if session is None:
            yield f"{GUESS} the step names no session. Unless a cookie does, all episodes share one env: use -u 1."
        elif is_ours:
            yield f"{GUESS} no route hands out a session's id, so the client makes one up."
            yield f"{_ID} = {'uuid4().int % 2**31' if session.schema.get('type') == 'integer' else 'str(uuid4())'}"
        for route in self._starts:
            hands_out_id = session is not None and route is first and not is_ours
            yield from self._guessed_values(route)
            yield f"result = self.send({self._request(route, self._task_for(route), has_id=not hands_out_id)})"
            if session is not None and hands_out_id:
                yield from _reading_the_id(route.reply, session)
        yield "return Reply(result)" if self._starts else f"return None  {GUESS} no route begins an episode."

    def _task_for(self, route: Route) -> str | None:
        """Return the expression for a route's part of the reset data. Of two routes, each gets the fields it lists."""
        takers = [each for each in self._starts if self._own_fields(each) or has_free_body(each)]
        if route not in takers:
            return None
        if len(takers) == 1 or has_free_body(route):
            return "data"
        names = [field.name for field in self._own_fields(route)]
        return f"{{key: data[key] for key in {literal(names)} if key in data}}"

    def _step(self) -> Iterator[str]:
        step = self._routes.step
        if others := self._routes.other_steps:
            yield f"{GUESS} this route was chosen over {', '.join(map(str, others))}."
        if has_free_body(step) and not self._own_fields(step):
            yield f"{GUESS} the document does not list the fields of a step."
        yield from self._guessed_values(step)
        yield f"response = self.request({self._request(step, 'action')})"
        yield "if response.status in (400, 422):"
        yield '    failure = EnvFailure("server_error", "the server refused a valid action", response.text)'
        yield '    raise ReportedError(failure, "bad_call" if response.status == 422 else "refusal")'
        listed = as_object(step.reply.get("properties"))
        if listed:
            yield "result = as_object(response.check().json())"
        else:
            yield f"{GUESS} the document does not describe the reply. These are the usual keys, or Gymnasium's tuple."
            yield "result = response.check().json()"
            yield "if isinstance(result, list):"
            yield '    result = dict(zip(("observation", "reward", "terminated", "truncated"), result[:-1]))'
            yield "result = as_object(result)"
        rewards, ends = ([key for key in keys if key in listed] for keys in (_REWARD_KEYS, _DONE_KEYS))
        if listed and (rewards[:1] != ["reward"] or not ends):
            yield f"{GUESS} the keys of the reward and of the episode's end."
        yield f'reward = self.read_reward(result.get("{(rewards or _REWARD_KEYS)[0]}"))'
        yield f"done = any(result.get(key) for key in {literal(ends or list(_DONE_KEYS[:3]))})"
        yield "return self.check_result(result, Reply(result, reward, done))"

    def _facts(self) -> Iterator[str]:
        step = self._routes.step
        fields = self._own_fields(step)
        if not fields and step.body is not None and (has_free_body(step) or _is_bare(step)):
            fields = [Field("action", "body", step.body if _is_bare(step) else {"type": "string"}, True)]
        # If every field has a default, the one that looks like the action is still worth sending.
        required = [field.name for field in fields if field.required or field.name in ("action", "text")]
        schemas = {field.name: field.schema for field in fields}
        if len(literal(schemas)) > _LONGEST_SCHEMA:
            schemas = {field.name: {"const": _example(field)} for field in fields if field.name in required}
        yield "fields = {  # Actions are generated from these schemas."
        yield from (f"    {literal(name)}: {literal(schema)}," for name, schema in schemas.items())
        yield "}"
        yield f'return {{"action_schema": {{"type": "object", "properties": fields, "required": {literal(required)}}}}}'

    def _id_in(self, route: Route) -> Field | None:
        return route.field_like(self._session) or (self._session if has_free_body(route) else None)

    def _own_fields(self, route: Route) -> list[Field]:
        """The fields that an action or the reset data fills: those of the body if there is one, else of the query."""
        place = "query" if route.body is None else "body"
        return [field for field in route.fields if field.place == place and field != self._id_in(route)]

    def _made_up(self, route: Route) -> list[Field]:
        """The required fields for which nothing else is sure to give a value."""
        filled = self._own_fields(route) if route is self._routes.step else []
        return [field for field in route.fields if field.required and field not in (self._id_in(route), *filled)]

    def _guessed_values(self, route: Route) -> Iterator[str]:
        if fields := self._made_up(route):
            yield f"{GUESS} the {'values' if fields[1:] else 'value'} of {', '.join(literal(f.name) for f in fields)}."

    def _request(self, route: Route, spread: str | None, *, has_id: bool = True) -> str:
        """Return the arguments of `request`. `spread` is an expression for a dict of the route's own fields."""
        entries: dict[str, list[str]] = {"body": [], "query": [], "header": []}
        in_path: dict[str, str] = {}

        def put(field: Field, value: str, as_segment: str) -> None:
            if field.place == "path":
                in_path[field.name] = as_segment
            else:
                value = f"str({value})" if field.place == "header" else value
                entries[field.place].append(f"{literal(field.name)}: {value}")

        for field in self._made_up(route):
            put(field, literal(value := _example(field)), re.sub(r"[^\w.-]", "_", str(value), flags=re.ASCII))
        if spread:
            entries["query" if route.body is None else "body"].append(f"**{spread}")
        if has_id and (field_of_id := self._id_in(route)):
            put(field_of_id, _ID, f"{{quote(str({_ID}))}}")
        path = re.sub(r"\{(.*?)\}", lambda name: in_path.get(name[1], "0"), route.path)
        body, query, headers = (_dict_of(entries[place]) for place in entries)
        arguments = [f'"{route.method}"', f'{"f" * ("{" in path)}"{path}"']
        if route.body is not None:
            arguments.append('action["action"]' if spread == "action" and _is_bare(route) else body)
        arguments += [f"{name}={value}" for name, value in (("query", query), ("headers", headers)) if value != "{}"]
        return ", ".join(arguments)


def _dict_of(entries: list[str]) -> str:
    return entries[0][2:] if len(entries) == 1 and entries[0].startswith("**") else f"{{{', '.join(entries)}}}"


def _is_bare(route: Route) -> bool:
    """Whether the body is one value, such as a string, and not an object."""
    return route.body is not None and route.body.get("type", "object") != "object"


def _reading_the_id(reply: dict[str, Any], session: Field) -> Iterator[str]:
    if reply.get("type") in ("integer", "string"):
        yield f'{_ID} = result["value"]'
    elif key := _id_key(reply, session):
        yield f"{_ID} = result[{literal(key)}]"
    else:
        yield f"{GUESS} the document does not say where the reply has the session's id. It may be the whole reply."
        keys = list(dict.fromkeys([session.name, "session_id", "env_id", "id", "value"]))
        yield f"{_ID} = next((result[key] for key in {literal(keys)} if key in result), None)"
        yield f"if {_ID} is None:"
        yield '    raise EnvFailure("user_error", "the session id has another key", list(result))'


def _id_key(reply: dict[str, Any], session: Field) -> str | None:
    names = list(as_object(reply.get("properties")))
    ids = [name for name in names if id_rank(Field(name, "body", {}, True)) is not None]
    return session.name if session.name in names else next(iter(ids), None)


def _example(field: Field) -> Any:
    """Prefer the document's own example, and then 0, which is a valid index of any list of tasks."""
    schema = field.schema
    if examples := as_list(schema.get("examples")) or [schema[key] for key in ("example", "default") if key in schema]:
        return examples[0]
    if schema == {"type": "integer"}:
        return 0
    with suppress(Unsatisfiable):
        return generate(schema, random.Random(0))
    return None
