"""Serves imitated shells with the replies of ``swe-rex`` 1.4. It never runs a command for real."""

import contextlib
import functools
import shlex

from aiohttp import web

from .faults import EnvError
from .http_server import Handler, HttpServer, Operation, json_response, read_body
from .sandboxes import sandbox_opener
from .sessions import AtCapacity, Sessions
from .shell import HOME, NOT_FOUND, absolute_path
from .shell_env import CommandResult, RemoteError, ShellEnv, shell_not_initialized
from .validation import Json, check_body, nullable, object_schema
from .worker import Call, Worker

_REMOTE_ERROR_STATUS = 511
_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_SESSION = object_schema({"session_type": {"enum": ["bash"]}}, {"session": _TEXT})
_ACTION = object_schema({"action_type": {"enum": ["bash", "bash_interrupt"]}}, {"session": _TEXT})
_COMMAND = object_schema(
    {"command": _TEXT}, {"timeout": nullable("number"), "check": {"enum": ["silent", "raise", "ignore"]}}
)
_EXECUTE = object_schema(
    {"command": {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}},
    {"timeout": nullable("number"), "shell": _FLAG, "check": _FLAG, "merge_output_streams": _FLAG},
)
_READ_FILE = object_schema({"path": _TEXT})
_WRITE_FILE = object_schema({"path": _TEXT, "content": _TEXT})


def add_swe_rex_routes(server: HttpServer) -> None:
    routes = _Routes(server.worker)
    server.add_info_route("/", lambda: {"message": "hello world"})
    server.add_info_route("/is_alive", lambda: {"is_alive": True, "message": ""})
    for operation in (
        routes.create_session,
        routes.run_in_session,
        routes.close_session,
        routes.execute,
        routes.read_file,
        routes.write_file,
        routes.close,
    ):
        server.add_operation("POST", f"/{operation.__name__}", functools.partial(_with_error_replies, operation))
    server.add_middleware(_LatestReply().repeat_for_same_request_id)
    server.add_middleware(_disconnect_after_error)


async def _with_error_replies(operation: Operation, request: web.BaseRequest, call: Call) -> web.StreamResponse:
    try:
        return await operation(request, call)
    except RemoteError as error:
        class_path, message = error.class_path, str(error)
    except EnvError as error:
        class_path, message = "builtins.RuntimeError", str(error)
    traceback = f"Traceback (most recent call last):\n{class_path}: {message}\n"
    exception = {"message": message, "class_path": class_path, "traceback": traceback, "extra_info": {}}
    return json_response({"swerexception": exception}, _REMOTE_ERROR_STATUS)


async def _disconnect_after_error(handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
    """Close the connection after a 511, with no header that announces it, as the real server does."""
    response = await handler(request)
    if response.status == _REMOTE_ERROR_STATUS and (transport := request.transport):
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
        transport.close()
    return response


class _LatestReply:
    """The real server remembers one reply, and sends it again for any request with the same ``X-Request-ID``."""

    _request_id: str | None = None
    _status = 200
    _body = b""

    async def repeat_for_same_request_id(self, handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
        request_id = request.headers.get("X-Request-ID")
        if request_id and request_id == self._request_id:
            return web.Response(body=self._body, status=self._status, content_type="application/json")
        response = await handler(request)
        body = getattr(response, "body", None)
        if request_id and body and response.status != _REMOTE_ERROR_STATUS:
            self._request_id, self._status, self._body = request_id, response.status, body
        return response


class _Routes:
    """Each public method serves the route of the same name."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        make_env = functools.partial(ShellEnv, worker, open_sandbox=sandbox_opener(worker, "shell"))
        self._sessions: Sessions[ShellEnv] = Sessions(worker, make_env)
        self._names_without_shell: set[str] = set()
        """These names stay taken until they are closed, although their shell was refused or ended by ``/close``."""
        self._files: Json = {f"{HOME}/README.md": "This is an imitated sandbox.\n"}
        """All sessions share these files, which exist only in memory."""

    async def create_session(self, request: web.BaseRequest, _: Call) -> web.Response:
        name = _session_name(await read_body(request, _SESSION))
        await self._worker.wait_for_connect()
        if name in self._names_without_shell or self._sessions.find(name):
            raise RemoteError("swerex.exceptions.SessionExistsError", f"session {name} already exists")
        try:
            session = self._sessions.open_named(name)
        except AtCapacity:
            # The real server has no limit of its own. It fails like this once it has 1,024 descriptors open.
            self._names_without_shell.add(name)
            raise RemoteError("builtins.ValueError", "filedescriptor out of range in select()") from None
        with self._sessions.using(session) as env:
            await env.set_up()
        return json_response({"output": f"agent@sandbox:{HOME}$ \r\n", "session_type": "bash"})

    async def run_in_session(self, request: web.BaseRequest, call: Call) -> web.Response:
        body = await read_body(request, _ACTION)
        is_command = body["action_type"] == "bash"
        if is_command:
            check_body(body, _COMMAND)
        name = _session_name(body)
        session = self._sessions.find(name)
        if session is None:
            raise shell_not_initialized() if name in self._names_without_shell else _unknown_session(name)
        with self._sessions.using(session) as env:
            if not is_command:
                env.interrupt()
                return _observation("", 0)
            call.begin_turn("served.tool_call")
            result = await env.run(body["command"], self._files, body.get("timeout"))
        check = body.get("check", "raise")
        self._judge_exit_code(body, result, raises=check == "raise")
        output = result.output + self._worker.padding
        # Reading the exit code adds two line breaks to the output.
        return _observation(output, None) if check == "ignore" else _observation(f"{output}\r\n\r\n", result.exit_code)

    async def close_session(self, request: web.BaseRequest, _: Call) -> web.Response:
        name = _session_name(await read_body(request, _SESSION))
        self._worker.counts.add("served.close")
        if session := self._sessions.find(name):
            await self._sessions.close(session)
        elif name in self._names_without_shell:
            self._names_without_shell.remove(name)
        else:
            raise _unknown_session(name)
        return json_response({"session_type": "bash"})

    async def execute(self, request: web.BaseRequest, call: Call) -> web.Response:
        """Run one command in a new shell, which takes no session slot."""
        body = await read_body(request, _EXECUTE)
        words = [body["command"]] if isinstance(body["command"], str) else body["command"]
        line = " ".join(words) if body.get("shell") else shlex.join(words)
        call.begin_turn("served.tool_call")
        with contextlib.closing(self._sessions.make_env(True)) as env:
            result = await env.run(line, self._files, body.get("timeout"))
        if result.exit_code == NOT_FOUND and not body.get("shell"):
            raise self._missing_file(words[0])
        self._judge_exit_code(body, result, raises=body.get("check", False))
        stdout, stderr = result.stdout, result.stderr
        if body.get("merge_output_streams"):
            stdout, stderr = stdout + stderr, ""
        return json_response({"stdout": stdout + self._worker.padding, "stderr": stderr, "exit_code": result.exit_code})

    async def read_file(self, request: web.BaseRequest, _: Call) -> web.Response:
        path = (await read_body(request, _READ_FILE))["path"]
        if absolute_path(path) not in self._files:
            raise self._missing_file(path)
        return json_response({"content": self._files[absolute_path(path)]})

    async def write_file(self, request: web.BaseRequest, _: Call) -> web.Response:
        body = await read_body(request, _WRITE_FILE)
        self._files[absolute_path(body["path"])] = body["content"]
        return json_response({})

    async def close(self, *_: object) -> web.Response:
        """End every client's shell and leave the names taken, as the real server does."""
        for session in self._sessions.all_named():
            self._names_without_shell.add(str(session.id))
            self._sessions.end(session, "server")
        return json_response({})

    def _judge_exit_code(self, body: Json, result: CommandResult, *, raises: bool) -> None:
        if result.exit_code:
            self._worker.counts.add("agent_errors")
            if raises:
                message = f"Command {body['command']!r} failed with exit code {result.exit_code}: {result.output!r}"
                raise RemoteError("swerex.exceptions.NonZeroExitCodeError", message)

    def _missing_file(self, path: str) -> RemoteError:
        self._worker.counts.add("agent_errors")
        return RemoteError("builtins.FileNotFoundError", f"[Errno 2] No such file or directory: {path!r}")


def _session_name(body: Json) -> str:
    return str(body.get("session", "default"))


def _unknown_session(name: str) -> RemoteError:
    return RemoteError("swerex.exceptions.SessionDoesNotExistError", f"session {name!r} does not exist")


def _observation(output: str, exit_code: int | None) -> web.Response:
    constant = {"failure_reason": "", "expect_string": "SHELLPS1PREFIX", "session_type": "bash"}
    return json_response({"output": output, "exit_code": exit_code, **constant})
