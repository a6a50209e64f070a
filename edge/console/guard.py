"""Access control for the console.

The Host header is checked to prevent DNS rebinding, and the Origin header to prevent cross-site
request forgery. If the console has tokens, the API also requires one, or a session cookie.
"""

import hmac
import ipaddress
import secrets
from itertools import product
from typing import NamedTuple, get_args
from urllib.parse import urlsplit

from aiohttp import web

from edge.console.sessions import SESSION_LIFETIME_S, SessionStore
from edge.core.errors import SiteError
from edge.site.output_settings import Console, Role, is_loopback
from edge.storage.journal import Journal

# A browser shares cookies between ports, so each cookie's name has a random suffix.
COOKIE_PREFIX = "dasedge"
MAX_COOKIES = 120
UNAUTHENTICATED_PATHS = ("/api/login", "/api/logout")
MIN_TOKEN_CHARACTERS = 16
ROLES = get_args(Role)
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Identity(NamedTuple):
    """Who has made a request, and with which rights."""

    role: Role
    name: str | None = None
    is_user: bool = False
    """Whether `name` is that of a configured user, and not one that the operator typed."""
    has_session: bool = False


class _BrowserSession(NamedTuple):
    cookie_name: str
    token: str
    operator: str


class RequestGuard:
    """Authorises requests according to `settings`, and stores the sessions in `journal`.

    Raises:
        SiteError: A token is unreadable, too short or not unique.
    """

    def __init__(self, settings: Console, journal: Journal) -> None:
        self._settings = settings
        self._sessions = SessionStore(journal)
        accounts = [
            (f"the token of {user.name}", user.token, Identity(user.role, user.name, is_user=True))
            for user in settings.users
        ]
        if settings.token:
            accounts.append(("console.token", settings.token, Identity("supervisor")))

        self._identities_by_token: dict[str, Identity] = {}
        for description, secret, identity in accounts:
            token = secret.read()
            if len(token) < MIN_TOKEN_CHARACTERS:
                raise SiteError(
                    f"{description} is too short; expected at least "
                    f"{MIN_TOKEN_CHARACTERS} characters"
                )
            if token in self._identities_by_token:
                raise SiteError(f"{description} is also another user's; expected unique tokens")
            self._identities_by_token[token] = identity

    def check_access(self, request: web.Request) -> None:
        """Check that `request` is permitted.

        Raises:
            web.HTTPForbidden: The Host header is not allowed, or a request that makes a change has
                neither a token nor the console's origin, or needs a higher role.
            web.HTTPUnauthorized: The path requires authentication, and the request has neither a
                token nor a session.
        """
        if not self._is_allowed_host(request.headers.get("Host", "")):
            raise web.HTTPForbidden(
                text="the Host header is not allowed; add the host name to console.names"
            )

        is_change = request.method not in ("GET", "HEAD")
        if is_change and not self._identify_bearer(request):
            allowed_origins = {f"{scheme}://{request.host}" for scheme in ("http", "https")}
            if request.headers.get("Origin") not in allowed_origins:
                raise web.HTTPForbidden(
                    text="the Origin header is missing or incorrect; a request that makes a change "
                    "requires the console's origin or its token"
                )

        if request.path.startswith("/api/") and request.path not in UNAUTHENTICATED_PATHS:
            self.require_role(request, "guard" if is_change else "viewer")

    def require_role(self, request: web.Request, role: Role) -> Identity:
        """Return the identity of `request`, or raise an HTTP error if it is below `role`."""
        identity = self._identify_bearer(request) or self._identify_session(request)
        if identity is None:
            if self._identities_by_token:
                raise web.HTTPUnauthorized(
                    text="authentication is required; sign in, or send the console's token"
                )
            identity = Identity("supervisor")
        if ROLES.index(identity.role) < ROLES.index(role):
            raise web.HTTPForbidden(
                text=f"this needs the role {role}, but {identity.name} is a {identity.role}"
            )
        return identity

    def resolve_operator(self, request: web.Request, typed_name: str | None) -> str | None:
        """Return the author of `request`. `typed_name` applies only if nothing else names one.

        Raises:
            web.HTTPForbidden: `typed_name` applies, and is the name of a configured user.
        """
        identity = self.require_role(request, "viewer")
        if identity.name:
            return identity.name
        self._validate_typed_name(typed_name or "")
        return typed_name or None

    def log_out(self, request: web.Request) -> web.Response:
        """End the session of `request`, and return a response that deletes its cookie."""
        response = web.json_response({})
        if session := self._find_session(request):
            self._sessions.end_session(session.token, request.cookies[session.cookie_name])
            response.del_cookie(session.cookie_name)
        return response

    def renew_session(self, request: web.Request, response: web.StreamResponse) -> None:
        """Extend any session of `request`, and the lifetime of its cookie in `response`."""
        if session := self._find_session(request):
            cookie = request.cookies[session.cookie_name]
            if self._sessions.renew_session(session.token, cookie):
                _set_cookie(request, response, session.cookie_name, cookie)

    def log_in(self, request: web.Request, token: str, typed_name: str) -> web.Response:
        """Create a session, and return a response that sets its cookie.

        Raises:
            web.HTTPError: `token` is incorrect, or is the shared one and `typed_name` is a user's.
        """
        identity = self._identify_token(token)
        if identity is None:
            raise web.HTTPUnauthorized(text="the token is incorrect")
        if not identity.is_user:
            self._validate_typed_name(typed_name)
        response = web.json_response({})
        session = self._find_session(request)
        cookie_name = session.cookie_name if session else f"{COOKIE_PREFIX}-{secrets.token_hex(4)}"
        cookie = self._sessions.create_session(token, identity.name or typed_name)
        _set_cookie(request, response, cookie_name, cookie)
        return response

    def _validate_typed_name(self, name: str) -> None:
        if name.strip().casefold() in (user.name.casefold() for user in self._settings.users):
            raise web.HTTPForbidden(text=f"{name} is a named user, who must use their own token")

    def _identify_bearer(self, request: web.Request) -> Identity | None:
        return self._identify_token(
            request.headers.get("Authorization", "").removeprefix("Bearer ")
        )

    def _identify_token(self, token: str) -> Identity | None:
        """Compare `token` with every configured one, each in constant time."""
        for valid_token, identity in self._identities_by_token.items():
            if hmac.compare_digest(token.encode(errors="replace"), valid_token.encode()):
                return identity
        return None

    def _identify_session(self, request: web.Request) -> Identity | None:
        session = self._find_session(request)
        if session is None:
            return None
        identity = self._identities_by_token[session.token]
        return identity._replace(name=identity.name or session.operator, has_session=True)

    def _find_session(self, request: web.Request) -> _BrowserSession | None:
        """Find this console's cookie among those of all the consoles on the same host."""
        cookie_names = [name for name in request.cookies if name.startswith(COOKIE_PREFIX)]
        for name, token in product(cookie_names[-MAX_COOKIES:], self._identities_by_token):
            operator = self._sessions.get_operator(token, request.cookies[name])
            if operator is not None:
                return _BrowserSession(name, token, operator)
        return None

    def _is_allowed_host(self, host_header: str) -> bool:
        """Test whether `host_header` is a loopback host, a configured name or an IP address.

        Another web site can make its own DNS name resolve to this board, so an unknown name is
        rejected. It cannot do that with an IP address, so any address is accepted unless the
        console listens only on a loopback address.
        """
        try:
            host_name = urlsplit(f"//{host_header}").hostname or ""
            if is_loopback(host_name) or host_name in map(str.lower, self._settings.names):
                return "@" not in host_header
            # This raises ValueError if `host_name` is not an IP address.
            ipaddress.ip_address(host_name)
        except ValueError:
            return False
        return not is_loopback(self._settings.host)


def _set_cookie(request: web.Request, response: web.StreamResponse, name: str, value: str) -> None:
    response.set_cookie(
        name,
        value,
        max_age=SESSION_LIFETIME_S,
        httponly=True,
        samesite="Strict",
        secure=request.secure or None,
    )
