"""Small clients for ORS, NeMo Gym and SWE-ReX. They work against the bundled server and against the real ones."""

import http.client
import json
import uuid
from dataclasses import dataclass

RESPONSE = {
    "id": "r",
    "created_at": 0,
    "model": "m",
    "object": "response",
    "output": [],
    "parallel_tool_calls": False,
    "tool_choice": "auto",
    "tools": [],
}
VERIFY = {"responses_create_params": {"input": "hi"}, "response": RESPONSE}
CLOSE = {"resources_session_id": "s1", "episode_id": {"rollout_id": "r1", "attempt": 0}}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The name and data of each server-sent event. Comments are left out."""
        blocks = (block.split("\r\n") for block in self.text.split("\r\n\r\n") if block.startswith("event"))
        return [(name.removeprefix("event: "), data.removeprefix("data: ")) for name, data in blocks]

    @property
    def result(self):
        """The result of an ORS call."""
        return json.loads("".join(data for name, data in self.events if name in ("chunk", "end")))

    @property
    def exception(self):
        """The class name in SWE-ReX's error reply."""
        assert self.status == 511
        return self.json["swerexception"]["class_path"].rpartition(".")[2]


class Client:
    """Each request uses a new connection, and redirects are not followed."""

    def __init__(self, server, headers=None):
        self.port = server.port
        self.headers = dict(headers or {})

    def begin(self, path, body=None, headers=None):
        """Send a request, which is a POST if it has a body, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        connection.request(*(("GET", path, None) if body is None else ("POST", path, json.dumps(body))), headers)
        return connection

    def finish(self, connection):
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def send(self, path, body=None, headers=None):
        return self.finish(self.begin(path, body, headers))


class Ors(Client):
    def __init__(self, server, env="shop"):
        super().__init__(server, {"X-Session-ID": uuid.uuid4().hex})
        self.env = env

    def create(self, **task):
        return self.send("/create", task or {"split": "train", "index": 1})

    def reset(self, **task):
        created = self.create(**task)
        return self.send(f"/{self.env}/prompt") if created.status == 200 else created

    def call(self, name, task_id=None, **arguments):
        return self.send(f"/{self.env}/call", {"name": name, "input": arguments, "task_id": task_id})

    def close(self):
        return self.send("/delete", {})


class NemoGym(Client):
    def finish(self, connection):
        reply = super().finish(connection)
        if cookie := reply.headers["Set-Cookie"]:
            self.headers["Cookie"] = cookie.partition(";")[0]
        return reply

    def reset(self, **row):
        return self.send("/seed_session", row)

    def call(self, name, **arguments):
        return self.send(f"/{name}", arguments)

    def verify(self):
        return self.send("/verify", VERIFY)

    def close(self):
        return self.send("/close_session", CLOSE)


class SweRex(Client):
    def __init__(self, server, token=None):
        super().__init__(server, token and {"X-API-Key": token})
        self.name = uuid.uuid4().hex

    def reset(self):
        return self.send("/create_session", {"session": self.name, "session_type": "bash", "startup_timeout": 20})

    def action(self, command, **fields):
        return {
            "session": self.name,
            "action_type": "bash",
            "command": command,
            "timeout": 20,
            "check": "silent",
        } | fields

    def run(self, command, **fields):
        return self.send("/run_in_session", self.action(command, **fields))

    def output(self, command):
        return self.run(command).json["output"].strip()

    def close(self):
        return self.send("/close_session", {"session": self.name, "session_type": "bash"})
