"""Tests that the stored journals of earlier releases are migrated whole, or left unchanged."""

import hmac
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from edge.console.sessions import SessionStore
from edge.core.errors import StateError
from edge.storage import journal as journal_module
from edge.storage import migrations
from edge.storage.annotations import Annotator
from edge.storage.command_queue import COMMISSION_COMMAND, PUBLISH_CHANGE_COMMAND
from edge.storage.database import connect_database, put_setting
from edge.storage.journal import Journal
from edge.storage.journal_client import JournalClient, JournalQuery
from edge.storage.state_directory import StateLock
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import REPOSITORY_ROOT, filter_alarm_starts, read_journal_alarms, wait_until

STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
STORED_STATES = ["release-0.2.0/state", "release-0.3.0/line/state", "release-0.3.0/tunnel/state"]
BACKUP_NAME = "journal-version-1.sqlite"
PENDING_CHANGE = {"type": "suppression", "state": "lifted", "zone": "Shaft", "time": "2030"}
FAULT_RECORD = {"type": "fault", "kind": "k", "state": "clear", "message": "", "time": ""}
# The one-page cache makes SQLite write the uncommitted changes to the disk before the signal.
KILLED_MIGRATION_SCRIPT = """
import os, pathlib, signal, sys
from edge.storage.database import connect_database
from edge.storage.migrations import apply_migrations

def kill_before_commit(statement):
    if statement == "COMMIT":
        os.kill(os.getpid(), signal.SIGKILL)

database = connect_database(pathlib.Path(sys.argv[1]), 1)
database.execute("PRAGMA cache_size = 1")
database.set_trace_callback(kill_before_commit)
apply_migrations(database)
"""


@pytest.fixture(params=STORED_STATES)
def state_directory(request, tmp_path):
    """A stored state directory, with each kind of setting that version 3 moves or discards."""
    directory = shutil.copytree(STORED_DIRECTORY / request.param, tmp_path / "state")
    session_key = hmac.digest(b"token", b"cookie", "sha256").hex()
    settings = {
        "delivered:mqtt": 2,
        f"session:{session_key}": ("Ada", time.time() + 600),
        "pending:17": PENDING_CHANGE,
        "commission": True,
        "save watched": True,
        "acknowledged:fibre_cut": ("2027", "Ada"),
    }
    with closing(connect_database(directory, 1, mode="rw")) as database, database:
        for key, value in settings.items():
            put_setting(database, key, value)
    return directory


def dump_database(path):
    """Return the schema version, and the rows of each table by name."""
    with closing(sqlite3.connect(path)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        tables = {name: database.execute(f"SELECT * FROM {name}").fetchall() for (name,) in names}
        return migrations.read_schema_version(database), tables


def read_schema(state_directory):
    """Return the columns of each table and index, by name."""
    with closing(sqlite3.connect(state_directory / "journal.sqlite")) as database:
        rows = database.execute("SELECT type, name FROM sqlite_master").fetchall()
        return {
            name: database.execute(f"PRAGMA {kind}_info({name})").fetchall() for kind, name in rows
        }


def query_journal(state_directory):
    client = JournalClient(state_directory)
    return {
        "alarms": list(client.iter_alarms(JournalQuery())),
        "changes": client.read_changes(JournalQuery()),
        "spans": client.read_labelled_spans(),
        "watched": client.read_daily_monitored_time(JournalQuery()),
        "settings": {key: value for key, value in client.read_settings().items() if key != "saves"},
    }


def assert_journal_resumed(journal):
    assert SessionStore(journal).get_operator("token", "cookie") == "Ada"
    assert journal.read_undelivered_entries("mqtt")[0].serial == 3
    (change_command,) = journal.commands.get_pending(PUBLISH_CHANGE_COMMAND)
    assert change_command.arguments == PENDING_CHANGE
    assert not journal.commands.get_pending(COMMISSION_COMMAND)
    assert journal.settings["acknowledged:fibre_cut"] == ("2027", "Ada")
    assert journal.loss_message is None


def test_daemon_backs_up_and_migrates_a_stored_journal(state_directory, tmp_path):
    path = state_directory / "journal.sqlite"
    stored_dump = dump_database(path)
    stored_results = query_journal(state_directory)

    # The second run reads the migrated tables.
    for _ in range(2):
        with closing(Journal(state_directory, ["mqtt"], 0)) as journal:
            assert journal.error_message is None
            assert_journal_resumed(journal)

    assert [path.name for path in state_directory.glob("*journal-*")] == [BACKUP_NAME]
    assert dump_database(state_directory / BACKUP_NAME) == stored_dump
    assert query_journal(state_directory) == stored_results
    version, tables = dump_database(path)
    assert version == migrations.SCHEMA_VERSION
    for name in stored_dump[1].keys() - {"settings", "sqlite_sequence"}:
        assert set(stored_dump[1][name]) <= set(tables[name])
    removed_keys = dict(stored_dump[1]["settings"]).keys() - dict(tables["settings"]).keys()
    removed_prefixes = {key.partition(":")[0] for key in removed_keys}
    assert removed_prefixes == {"delivered", "session", "pending", "commission", "save watched"}

    Journal(tmp_path / "new", [], 0).close()
    assert read_schema(state_directory) == read_schema(tmp_path / "new")


def test_earlier_annotations_become_the_start_of_an_append_only_history(state_directory):
    with closing(connect_database(state_directory, 1, mode="rw")) as database, database:
        database.execute(
            "UPDATE alarms SET acknowledged = '2027', verdict = 'true', note = 'First' WHERE id = 1"
        )
    Annotator(state_directory, "Ben").set_verdicts({1: "nuisance"}, note="Second")

    annotations = JournalClient(state_directory).read_annotations(1)
    values = [item.get("verdict") or item.get("note") or item["time"] for item in annotations]
    assert values == ["2027", "true", "First", "nuisance", "Second"]
    assert annotations[-1]["operator"] == "Ben"
    with (
        closing(connect_database(state_directory, 1, mode="rw")) as database,
        pytest.raises(sqlite3.IntegrityError, match="append-only"),
    ):
        database.execute("DELETE FROM annotations")


@pytest.mark.parametrize("is_writable", [True, False])
def test_client_reads_an_earlier_journal_without_modifying_it(
    state_directory, monkeypatch, is_writable
):
    # File permissions do not restrict root, so the test replaces the check.
    monkeypatch.setattr(os, "access", lambda *_: is_writable)
    stored_bytes = (state_directory / "journal.sqlite").read_bytes()
    results = query_journal(state_directory)
    assert results["alarms"]
    assert results["changes"][-1] == PENDING_CHANGE
    assert (state_directory / "journal.sqlite").read_bytes() == stored_bytes


def test_client_write_migrates_only_if_no_daemon_is_running(state_directory):
    annotator = Annotator(state_directory, "Ada")
    with closing(StateLock(state_directory)):
        assert query_journal(state_directory)["alarms"]
        with pytest.raises(StateError, match="restart it"):
            annotator.set_verdicts({1: "true"})
    assert dump_database(state_directory / "journal.sqlite")[0] == 1

    annotator.set_verdicts({1: "true"})
    assert read_journal_alarms(state_directory)[0]["judged_by"] == "Ada"
    assert (state_directory / BACKUP_NAME).exists()


def test_killed_migration_changes_nothing_and_is_repeated(state_directory):
    path = state_directory / "journal.sqlite"
    stored_dump = dump_database(path)
    arguments = [sys.executable, "-c", KILLED_MIGRATION_SCRIPT, state_directory]
    assert subprocess.run(arguments, cwd=REPOSITORY_ROOT, check=False).returncode == -signal.SIGKILL
    assert dump_database(path) == stored_dump

    with closing(Journal(state_directory, ["mqtt"], 0)) as journal:
        assert_journal_resumed(journal)
    assert dump_database(path)[0] == migrations.SCHEMA_VERSION


@pytest.mark.parametrize("failing_step", ["backup", "migration"])
def test_failed_migration_loses_nothing_and_is_retried(state_directory, monkeypatch, failing_step):
    path = state_directory / "journal.sqlite"
    stored_dump = dump_database(path)
    monkeypatch.setattr(journal_module, "RETRY_INTERVAL_S", 0.05)
    run_migration = migrations._run_migration

    def run_failing_migration(database, migration, schema):
        run_migration(database, migration, schema)
        if schema == "main" and migration is migrations.MIGRATIONS[-1]:
            database.execute("SELECT * FROM missing_table")

    if failing_step == "backup":
        monkeypatch.setattr(migrations, "get_free_bytes", lambda _: 0)
    else:
        monkeypatch.setattr(migrations, "_run_migration", run_failing_migration)

    with closing(Journal(state_directory, ["mqtt"], 0)) as journal:
        assert "cannot be migrated" in journal.error_message
        assert_journal_resumed(journal)
        (record,) = journal.write([FAULT_RECORD])
        journal.set_setting("time zone", "Europe/Oslo")
        assert journal.terminal_queue[-1] == record | {"journalled": False}
        assert dump_database(path) == stored_dump

        monkeypatch.undo()
        wait_until(lambda: not journal.error_message)
        assert_journal_resumed(journal)

    assert JournalClient(state_directory).read_faults()[-1]["event"] == record["event"]
    assert JournalClient(state_directory).read_settings()["time zone"] == "Europe/Oslo"
    assert dump_database(state_directory / BACKUP_NAME) == stored_dump


def test_daemon_detects_while_the_backup_cannot_be_written(tmp_path, samples):
    release_directory = STORED_DIRECTORY / "release-0.2.0"
    state_directory = shutil.copytree(release_directory / "state", tmp_path / "state")
    # A directory at the backup's path makes the write fail.
    (state_directory / BACKUP_NAME).mkdir()
    options = ["--feed=udp://127.0.0.1:0", f"--state={state_directory}"]
    with DaemonProcess(str(release_directory / "sites/tunnel.toml"), *options) as daemon:
        daemon.send_blocks([samples], rate_hz=4000, speed=8)
        wait_until(lambda: filter_alarm_starts(daemon.records))
        assert not filter_alarm_starts(daemon.records)[0]["journalled"]
        (state_directory / BACKUP_NAME).rmdir()
        daemon.stop()

    new_ids = [alarm["id"] for alarm in filter_alarm_starts(daemon.records)]
    assert [alarm["id"] for alarm in read_journal_alarms(state_directory)] == [1, 2, 3, *new_ids]
