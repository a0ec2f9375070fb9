"""Running the application on a socket."""

import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from turnfold.errors import InvalidInput
from turnfold.server.monitor import logger


def listen(host: str, port: int) -> socket.socket:
    """A socket that already queues connections. Port 0 takes any that is free."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])
        # asyncio turns off Nagle's 40 ms delay only on a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share a busy port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2_048)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        why = getattr(error, "strerror", None) or "that is not a host's name"
        raise InvalidInput(
            f"Cannot listen on {host}:{port}: {why}. Choose another --host or --port."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp, drain: float = 5) -> uvicorn.Server:
    """Start it with `run([listener])`. Told to stop, it gives open requests `drain` seconds."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        ws="none",
        server_header=False,
        proxy_headers=False,  # or else a header could say whose socket is calling
        timeout_keep_alive=75,  # longer than clients keep theirs, so none is closed under them
        timeout_graceful_shutdown=drain,  # type: ignore[arg-type]
    )
    return _Server(config)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if waiting := len(self.server_state.tasks):
            limit = self.config.timeout_graceful_shutdown
            logger.info("Stopping. Open requests (%d) have %g seconds to end.", waiting, limit)
        await super().shutdown(sockets)
        for handler in logging.getLogger().handlers:  # SIGTERM then ends the process at once
            handler.flush()
