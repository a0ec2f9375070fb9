"""Telling who is calling: by the token, by a browser's cookie, or by who owns the socket.

With `TURNFOLD_TOKEN` set, everyone needs it. Without it, the server makes a token of its own, and
where the kernel can say that a connection comes from the server's own user, that is enough too.
"""

import hashlib
import hmac
import ipaddress
import os
import secrets
import socket
import struct
import sys

from itsdangerous import TimestampSigner
from starlette.requests import HTTPConnection
from starlette.responses import Response

from turnfold.errors import InvalidInput

TOKEN_HEADER = "X-Turnfold-Token"
SIGNED_IN_SECONDS = 7 * 24 * 3_600

Address = tuple[str, int]


class Access:
    """One for each server, at `app.state.access`."""

    def __init__(self, token: str | None, host: str) -> None:
        token = (token or os.environ.get("TURNFOLD_TOKEN", "")).strip()
        self.loopback = is_loopback(host)
        if not token and not self.loopback:
            raise InvalidInput(
                f"Listening on {host!r} would open every conversation to the network. "
                "Set TURNFOLD_TOKEN to a long secret first, or listen on 127.0.0.1."
            )
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput("TURNFOLD_TOKEN must be printable ASCII: it is sent in a header.")
        self.made_token = not token
        self.token = token or secrets.token_urlsafe()
        self.knows_owner = self.made_token and _kernel_names_callers()
        """Whether the programs of the user who runs the server get in without the token."""
        self._signer = TimestampSigner(self.token, salt="sign-in", digest_method=hashlib.sha256)

    def is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.strip().encode("utf-8", "replace"), self.token.encode())

    def is_owner(self, request: HTTPConnection) -> bool:
        client, server = request.scope.get("client"), request.scope.get("server")
        return bool(self.knows_owner and client and server and _is_our_user(client, server))

    def is_signed_in(self, request: HTTPConnection) -> bool:
        cookie = request.cookies.get(_cookie_name(request))
        return bool(cookie and self._signer.validate(cookie, max_age=SIGNED_IN_SECONDS))

    def sign_in(self, request: HTTPConnection, response: Response) -> None:
        """The cookie is the time, signed with the token. It works on any server with that token."""
        response.set_cookie(
            _cookie_name(request),
            self._signer.sign("browser").decode(),
            max_age=SIGNED_IN_SECONDS,
            httponly=True,
            samesite="lax",  # a link from another site works; the guard checks a change's Origin
            secure=request.headers.get("x-forwarded-proto") == "https",
        )

    def sign_out(self, request: HTTPConnection, response: Response) -> None:
        response.delete_cookie(_cookie_name(request))


def is_loopback(host: str) -> bool:
    """Judged by how it is written: a name that merely resolves to loopback may be anyone's."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _cookie_name(request: HTTPConnection) -> str:
    """A browser shares cookies among the ports of a host, so each port needs a name of its own."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"turnfold_session_{port}" if port.isascii() and port.isdigit() else "turnfold_session"


# Linux's sock_diag(7), which is what `ss` uses: a question about one socket, and its answer.
_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST = 4, 20, 1
_ANY_STATE, _ANY_COOKIE = 0xFFFF_FFFF, b"\xff" * 8
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16s4x8s")  # header, protocol, the socket's two ends
_ANSWER = struct.Struct("=4xH10x 4x4s44x 12xII")  # kind, ports, user, inode


def _is_our_user(client: Address, server: Address) -> bool:
    """Whether this process's user holds the client's end of a connection within this machine."""
    if sys.platform != "linux":
        return False
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    ports = struct.pack("!HH", client[1], server[1])
    try:
        hosts = [socket.inet_pton(family, host) for host in (client[0], server[0])]
        header = (_QUESTION.size, _BY_FAMILY, _IS_REQUEST, family, socket.IPPROTO_TCP, _ANY_STATE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
            kernel.send(_QUESTION.pack(*header, ports, *hosts, _ANY_COOKIE))
            answer = kernel.recv(8_192, socket.MSG_DONTWAIT)
        kind, found, user, inode = _ANSWER.unpack_from(answer)
    except (OSError, struct.error):
        return False
    # For a connection that is gone, the kernel may answer with a listener on the same port. And a
    # socket that its program has closed has no inode, and can look as if it were root's.
    return bool(kind == _BY_FAMILY and found == ports and inode and user == os.geteuid())


def _kernel_names_callers() -> bool:
    """Tried on a connection of our own, since some sandboxes imitate Linux without sock_diag."""
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname(), timeout=5) as client,
        ):
            return _is_our_user(client.getsockname(), client.getpeername())
    except OSError:
        return False
