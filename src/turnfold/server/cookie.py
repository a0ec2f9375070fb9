"""The inspector's sign-in cookie: an expiry time signed with the token, never the token itself.

Nothing is stored, so it works on every server with the same token, until that token changes.
"""

import hmac
import time

from starlette.requests import HTTPConnection
from starlette.responses import Response

NAME = "turnfold_session"
LIFETIME = 7 * 24 * 3_600


def is_token(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode("utf-8", "replace"), token.encode())


def sign_in(request: HTTPConnection, response: Response, given: str) -> bool:
    """Whether `given` is the server's token. If so, `response` now sets the cookie."""
    token = request.app.state.token
    if not token or not is_token(given.strip(), token):
        return False
    response.set_cookie(
        NAME,
        signed(str(int(time.time()) + LIFETIME), token),
        max_age=LIFETIME,
        httponly=True,
        samesite="strict",
        secure=request.url.scheme == "https",
    )
    return True


def is_signed_in(request: HTTPConnection, token: str) -> bool:
    value = request.cookies.get(NAME, "")
    expiry = value.partition(".")[0]
    if not (expiry.isascii() and expiry.isdigit() and len(expiry) < 19):
        return False
    return is_token(value, signed(expiry, token)) and int(expiry) > time.time()


def signed(expiry: str, token: str) -> str:
    return (
        f"{expiry}.{hmac.new(token.encode(), f'sign-in {expiry}'.encode(), 'sha256').hexdigest()}"
    )
