"""The base class of clients that speak HTTP."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar
from urllib.parse import urlencode

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.failures import remedy_for
from envusers.core.secrets import worth_hiding
from envusers.core.text import one_line
from envusers.protocols.client import Client, KeepAlive
from envusers.protocols.lone_session import lone_client
from envusers.protocols.replies import check_result, read_reward
from envusers.transport.clock import CallClock
from envusers.transport.events import Event
from envusers.transport.http import Connection, Response
from envusers.transport.messages import decode, encode, json_of, malformed, parse_json, unexpected_status
from envusers.transport.target import Target

_FACTS_TIMEOUT_S = 60.0


class HttpResponse:
    """A server's response. Its body has been read, unless it is a stream of events."""

    def __init__(self, response: Response) -> None:
        self.status = response.status
        self.is_stream = response.is_stream
        self._response = response
        self._body = None if self.is_stream else response.body()

    def header(self, name: str) -> str:
        """Return the header's value, or "" if there is none."""
        return self._response.header(name.lower())

    @property
    def body(self) -> bytes:
        if self._body is None:
            self._body = self._response.body()
        return self._body

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """Return the body's JSON value, whatever the status is. Raises EnvFailure if the body is not JSON."""
        return parse_json(self.body)

    def check(self) -> "HttpResponse":
        """Return this response if its status is 2xx. Otherwise raise the EnvFailure that the status stands for."""
        if not 200 <= self.status < 300:
            raise unexpected_status(self.status, self.body)
        return self

    def events(self, until: Collection[str] = ()) -> Iterator[Event]:
        """Yield the server-sent events of a 2xx response as they arrive. Each has a `name` and its `data` as text.

        The first event that `until` names is the last, and the call is timed up to it. If the stream ends before such
        an event, the call fails.
        """
        if not self.check().is_stream:
            raise malformed("the reply is not a stream of events", self.body)
        last_names = (until,) if isinstance(until, str) else until
        for event in self._response.events():
            if event.name in last_names:
                self._response.finish()
                yield event
                return
            yield event
        if last_names:
            raise EnvFailure("disconnected", "the event stream ended before the result")


class HttpClient(Client):
    """A base for protocols on HTTP. It provides TLS, credentials, cookies, deadlines and the kernel's clock.

    Once a request has been sent, `close` is called even after a failure, on a new connection if necessary.
    """

    request_type = "HTTP"
    keeps_deadline = True

    token_header: ClassVar[str | None] = None
    """The header that carries ENVUSERS_TOKEN. If this is None, the token is sent as a bearer token."""

    check_result = staticmethod(check_result)
    parse_json = staticmethod(parse_json)
    read_reward = staticmethod(read_reward)

    def __init__(self, target: Target, clock: CallClock) -> None:
        super().__init__(target, clock)
        self._connection = Connection(target, clock, self.token_header)
        self.headers: dict[str, str] = {}
        """These are sent with every request of this session."""
        self.cookies = self._connection.cookies
        """This session's cookies by name. They start as the user's own, and the server's replies add to them."""

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        if cls.read_facts is HttpClient.read_facts:
            return {}
        secrets = worth_hiding(target.secrets)
        try:
            with lone_client(cls, target, min(_FACTS_TIMEOUT_S, target.settings.client_timeout)) as session:
                # The facts travel to the workers, so they must be plain data.
                return decode(encode(session.call(session.client.read_facts)))
        except EnvFailure as failure:
            detail = one_line(failure.detail, 200, secrets)
            problem = f"{failure.reason} ({detail})" if detail else failure.reason
            message = f"{target.name} could not be asked what it serves: {problem}. {remedy_for(failure.code)}"
            raise SetupError(message.strip()) from None
        except SetupError:
            raise
        except Exception as error:
            words = one_line(f"{type(error).__name__}: {error}", 200, secrets)
            raise SetupError(
                f"{cls.__name__}.read_facts must return a dict of plain data, but raised {words}"
            ) from None

    def read_facts(self) -> dict[str, Any]:
        """This runs once before the load, on a client of its own. Every session finds the result in `target.facts`.

        The key `reset_data` gives the rows to use if the user gives none, and `notes` gives sentences for the summary.
        """
        return {}

    def connect(self) -> None:
        self._connection.open()

    def request(
        self,
        method: str,
        route: str,
        message: object = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> HttpResponse:
        """Send a request to a route of the host, and return the response whatever its status is.

        A `message` of bytes is sent as it is, None sends no body, and anything else is sent as JSON.
        """
        fields = {**self.headers, **headers} if headers else self.headers
        if query:
            route += ("&" if "?" in route else "?") + urlencode(query, doseq=True)
        resource = self.target.resource(route)
        return HttpResponse(self._connection.request(method.upper(), resource, message, fields))

    def get(self, route: str, query: Mapping[str, Any] | None = None) -> Any:
        """GET a route, and return the JSON value of a 2xx response. Any other response fails the call."""
        return self.request("GET", route, query=query).check().json()

    def post(self, route: str, message: object) -> dict[str, Any]:
        """POST to a route, and return the JSON object of a 2xx response. Any other response fails the call."""
        return json_of(*self.exchange("POST", route, message))

    def exchange(self, method: str, route: str, message: object = None) -> tuple[int, bytes]:
        response = self.request(method, route, message)
        return response.status, response.body

    def keep_alive(self, every_s: float, ping: Callable[["HttpClient"], object]) -> None:
        """Call `ping` now and then at this interval, in the background, until the session ends.

        `ping` gets a client with a connection of its own and this session's headers and cookies. Each call counts as
        the operation `ping`, and a failure fails the episode.
        """
        if not every_s > 0:
            raise ValueError(f"the interval between pings must be above 0 seconds, and is {every_s!r}")
        if self.on_keep_alive is not None:
            pinger = HttpClient(self.target, CallClock())
            pinger._connection = Connection(self.target, pinger.call_clock, self.token_header)
            pinger.headers = self.headers
            pinger.cookies = pinger._connection.cookies = self._connection.cookies
            self.on_keep_alive(KeepAlive(pinger, every_s, partial(ping, pinger)))

    def drop(self, *, reset: bool = False) -> None:
        self._connection.drop(reset)

    @property
    def outlives_connection(self) -> bool:
        return self._connection.has_sent and type(self).close is not Client.close
