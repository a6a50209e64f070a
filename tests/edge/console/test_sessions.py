"""Tests of the console's session store."""

import time
from contextlib import closing

from edge.console import sessions
from edge.console.sessions import SessionStore
from edge.storage.journal import Journal


def test_oldest_sessions_are_evicted_while_the_clock_steps_back_between_restarts(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 3)
    start_s = time.time()
    cookies = []
    for index in range(5):
        monkeypatch.setattr(time, "time", lambda index=index: start_s - 3600 * index)
        with closing(Journal(tmp_path, [], 0)) as journal:
            cookies.append(SessionStore(journal).create_session("token", str(index)))

    with closing(Journal(tmp_path, [], 0)) as journal:
        operators = [SessionStore(journal).get_operator("token", cookie) for cookie in cookies]
        assert operators == [None, None, "2", "3", "4"]


def test_use_renews_a_session(tmp_path, monkeypatch):
    start_s = time.time()
    with closing(Journal(tmp_path, [], 0)) as journal:
        store = SessionStore(journal)
        used_cookie, unused_cookie = (store.create_session("token", "Ada") for _ in range(2))
        assert not store.renew_session("token", used_cookie)
        monkeypatch.setattr(time, "time", lambda: start_s + 29 * 86_400)
        assert store.renew_session("token", used_cookie)

    monkeypatch.setattr(time, "time", lambda: start_s + 58 * 86_400)
    with closing(Journal(tmp_path, [], 0)) as journal:
        assert SessionStore(journal).get_operator("token", used_cookie) == "Ada"
        assert SessionStore(journal).get_operator("token", unused_cookie) is None
