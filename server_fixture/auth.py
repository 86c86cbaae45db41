"""Applies ``--auth-token``."""

from aiohttp import web

from .http_server import Handler, HttpServer, error_response


def require_token(server: HttpServer, token: str) -> None:
    """Answer 401 unless a request has the token in the header that the env's protocol uses."""
    if server.worker.options.env in ("ors", "swe-rex"):
        header, scheme, expected = "X-API-Key", "APIKey", token
    else:
        header, scheme, expected = "Authorization", "Bearer", f"Bearer {token}"

    async def check(handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
        given = request.headers.get(header)
        if given == expected:
            return await handler(request)
        server.worker.counts.add("unauthorized")
        if given:
            return error_response(401, "Invalid API Key")
        response = error_response(401, "Not authenticated")
        response.headers["WWW-Authenticate"] = scheme
        return response

    server.add_middleware(check)
