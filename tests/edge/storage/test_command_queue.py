"""Tests that a command runs at most once, and never after its client has stopped waiting."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from edge.core.errors import CommandTimeoutError, StateError
from edge.storage import command_queue
from edge.storage.command_queue import insert_command, submit_command
from edge.storage.journal import Journal
from edge.storage.journal_file import JournalFile
from edge.storage.transactions import open_for_reading, open_transaction
from tests.helpers import wait_until


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path, [], 0)) as journal:
        yield journal


def count_commands(state_directory):
    with open_for_reading(state_directory) as database:
        return database.execute("SELECT count(*) FROM commands").fetchone()[0]


def wait_for_commands(journal, count):
    wait_until(lambda: len(journal.commands.get_pending("test")) == count)
    return journal.commands.get_pending("test")


def test_each_client_receives_the_result_of_its_command(tmp_path, journal):
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(submit_command, tmp_path, "test", 20, {"index": index})
            for index in range(2)
        ]
        commands = wait_for_commands(journal, 2)
        assert not journal.commands.get_pending("other")
        for command in commands:
            assert journal.commands.complete_command(command, command.arguments)
            assert not journal.commands.complete_command(command, "repeated")
        assert [future.result() for future in futures] == [{"index": 0}, {"index": 1}]
    assert count_commands(tmp_path) == 0


def test_timed_out_command_cannot_run_even_if_the_daemon_misses_its_withdrawal(
    tmp_path, journal, monkeypatch
):
    monkeypatch.setattr(command_queue, "RESULT_COMMIT_TIMEOUT_S", 0.1)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(submit_command, tmp_path, "test", timeout_s=2)
        (command,) = wait_for_commands(journal, 1)
        monkeypatch.setattr(JournalFile, "read_client_state_if_changed", lambda _: None)
        with pytest.raises(CommandTimeoutError, match="withdrawn"):
            future.result()

    assert not journal.commands.get_pending("test")
    assert not journal.commands.complete_command(command)
    assert count_commands(tmp_path) == 0


def test_blocked_commit_does_not_block_or_repeat_a_completion(tmp_path, journal, monkeypatch):
    commit_batch = JournalFile.commit_batch
    commit_started = threading.Event()
    disk_recovered = threading.Event()

    def commit_after_recovery(*arguments):
        commit_started.set()
        assert disk_recovered.wait(20)
        commit_batch(*arguments)

    with open_transaction(tmp_path) as database:
        insert_command(database, "test", {})
    (command,) = wait_for_commands(journal, 1)
    monkeypatch.setattr(JournalFile, "commit_batch", commit_after_recovery)
    journal.set_setting("key", 1)
    assert commit_started.wait(20)

    assert journal.commands.complete_command(command)
    # This makes the daemon reload the table while the completed command is still in it.
    with open_transaction(tmp_path) as database:
        insert_command(database, "other", {})
    disk_recovered.set()
    wait_until(lambda: journal.commands.get_pending("other"))
    assert not journal.commands.get_pending("test")
    wait_until(lambda: count_commands(tmp_path) == 1)


def test_starting_daemon_keeps_only_durable_commands(tmp_path):
    Journal(tmp_path, [], 0).close()
    with open_transaction(tmp_path) as database:
        for index in range(5):
            insert_command(database, "test", {"index": index})

    with ThreadPoolExecutor() as executor:
        future = executor.submit(submit_command, tmp_path, "test", timeout_s=20)
        wait_until(lambda: count_commands(tmp_path) == 6)
        with closing(Journal(tmp_path, [], 0)) as journal:
            commands = journal.commands.get_pending("test")
            assert [command.arguments for command in commands] == [{"index": i} for i in range(5)]
        with pytest.raises(StateError, match="discarded"):
            future.result()


def test_row_of_a_killed_client_is_deleted_by_the_next_client(tmp_path, journal, monkeypatch):
    monkeypatch.setattr(command_queue, "RESULT_COMMIT_TIMEOUT_S", 0)
    with open_transaction(tmp_path) as database:
        insert_command(database, "test", {}, deadline_s=time.monotonic() - 3600)
    with pytest.raises(CommandTimeoutError):
        submit_command(tmp_path, "test", timeout_s=0)
    assert count_commands(tmp_path) == 0
