"""Stores a session for each signed-in browser.

The journal stores the sessions, so operators stay signed in when the daemon restarts.
"""

import hmac
import secrets
import time

from edge.storage.journal import Journal
from edge.storage.journal_file import Session

SESSION_LIFETIME_S = 30 * 86_400
"""A session ends after this time without use."""
RENEWAL_INTERVAL_S = 3600
MAX_SESSIONS = 200


class SessionStore:
    """The sessions in `journal`.

    A cookie is not stored. A session's key is the HMAC of its cookie under the token with which the
    operator signed in, so a change of that token invalidates the session.
    """

    def __init__(self, journal: Journal) -> None:
        self._sessions = journal.sessions

    def create_session(self, token: str, operator: str) -> str:
        """Create a session for the name `operator`, and return its cookie.

        The oldest sessions are deleted, so that at most `MAX_SESSIONS` exist.
        """
        for key in list(self._sessions.rows)[: 1 - MAX_SESSIONS]:
            self._sessions.set_row(key, None)

        cookie = secrets.token_urlsafe(24)
        session = Session(operator, expires_at_s=time.time() + SESSION_LIFETIME_S)
        self._sessions.set_row(_derive_key(token, cookie), session)
        return cookie

    def get_operator(self, token: str, cookie: str) -> str | None:
        """Return the operator name of the session for `cookie`, which can be an empty string.

        The result is None if `token` has no such session, or if it has expired.
        """
        session = self._sessions.rows.get(_derive_key(token, cookie))
        return session.operator if session and time.time() < session.expires_at_s else None

    def renew_session(self, token: str, cookie: str) -> bool:
        """Extend an existing session if that is due, and return whether it was."""
        key = _derive_key(token, cookie)
        session = self._sessions.rows.get(key)
        expires_at_s = time.time() + SESSION_LIFETIME_S
        if session is None or expires_at_s - session.expires_at_s < RENEWAL_INTERVAL_S:
            return False
        # The deletion moves the session to the end, so that an unused one is evicted before it.
        self._sessions.set_row(key, None)
        self._sessions.set_row(key, Session(session.operator, expires_at_s))
        return True

    def end_session(self, token: str, cookie: str) -> None:
        """Delete the session of `token` for `cookie`, if there is one."""
        key = _derive_key(token, cookie)
        if key in self._sessions.rows:
            self._sessions.set_row(key, None)


def _derive_key(token: str, cookie: str) -> str:
    return hmac.digest(token.encode(), cookie.encode(errors="replace"), "sha256").hex()
