"""The base class of clients that send JSON over HTTP."""

from typing import Any

from envusers.protocols.client import Client
from envusers.transport.clock import CallClock
from envusers.transport.http import Connection
from envusers.transport.messages import json_of
from envusers.transport.target import Target


class HttpClient(Client):
    """A base for protocols that send JSON over HTTP. It brings TLS, headers, deadlines and the kernel's clock."""

    request_type = "HTTP"
    keeps_deadline = True

    def __init__(self, target: Target, link: CallClock) -> None:
        super().__init__(target, link)
        self._connection = Connection(target, link)

    def connect(self) -> None:
        self._connection.open()

    def post(self, route: str, message: object) -> dict[str, Any]:
        """POST JSON to a route of the host, and return the JSON object of a 2xx reply. Anything else fails."""
        return json_of(*self.exchange("POST", route, message))

    def exchange(self, method: str, route: str, message: object = None) -> tuple[int, bytes]:
        response = self._connection.request(method, self.target.address.route(route), message)
        return response.status, response.body()

    def drop(self, *, reset: bool = False) -> None:
        self._connection.drop(reset)
