"""The ``envusers serve`` command. It does every start-up step that can fail before a request arrives."""

import contextlib
import os
import socket
import ssl
import sys

from .options import BACKLOG, PROG, Options, StartError, parse_options

# macOS reports no hard limit on open files, but refuses a soft limit above this number.
_FALLBACK_OPEN_FILES = 10240


def main(argv: list[str] | None = None) -> int:
    """Serve until stopped, and then exit the process. This returns, with 2, only if the server cannot start."""
    try:
        options = parse_options(argv)
        if sys.platform == "win32":
            raise StartError("it needs a POSIX system: start it in WSL or on another machine, and give that as --host")
        tls = _tls_context(options)
        _set_open_file_limit(options.max_open_files)
        listeners = _listen(options)
    except StartError as error:
        print(f"{PROG}: {error}", file=sys.stderr)
        return 2

    # Importing aiohttp takes most of the start-up time, so it is put off until the options are known to be valid. A
    # quarter of that time goes on loading the system's certificates, which only aiohttp's client needs.
    os.environ["SSL_CERT_FILE"] = os.devnull
    from .processes import run

    options.port = listeners[0].getsockname()[1]
    run(options, listeners, tls, _url(options))


def _url(options: Options) -> str:
    scheme = "https" if options.certfile else "http"
    host = f"[{options.host}]" if ":" in options.host else options.host
    path = "/mcp" if options.env == "mcp" else ""
    return f"{scheme}://{host}:{options.port}{path}"


def _tls_context(options: Options) -> ssl.SSLContext | None:
    if options.certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.certfile, options.keyfile)
    except OSError as error:
        raise StartError(f"cannot load --certfile {options.certfile} and its key as PEM: {error}") from None
    return context


def _set_open_file_limit(wanted: int | None) -> None:
    import resource  # Windows lacks it.

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _FALLBACK_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted or highest, highest), hard))


def _listen(options: Options) -> list[socket.socket]:
    """Return one listening socket for each worker, all on the same port."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        first = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        first.bind((options.host, options.port))
        listeners = [first] * options.workers
        if options.workers > 1 and sys.platform == "linux":
            # Linux spreads connections evenly over sockets that share a port. Sharing is
            # turned on only after the first bind, so that a busy port is still refused.
            first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            for index in range(1, options.workers):
                listeners[index] = sibling = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
                sibling.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sibling.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                sibling.bind(first.getsockname())
        for listener in listeners:
            listener.listen(BACKLOG)
    except OSError as error:
        raise StartError(
            f"cannot listen on {options.host}:{options.port}: {error.strerror}; "
            "choose another --host or --port (0 picks a free port)"
        ) from None
    return listeners
