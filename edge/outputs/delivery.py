"""Delivers the journal's records to one destination, in order and at least once.

The journal stores each output's position, so delivery resumes after a restart or an outage of any
length. MQTT, the webhook and the notifications share this retry logic, and each provides only the
function that sends one record.
"""

import ssl
import threading
import time
from collections.abc import Callable

from edge.core.errors import SiteError
from edge.core.fault_timer import FaultTimer
from edge.core.records import Record
from edge.storage.journal import Journal

MIN_RETRY_DELAY_S = 0.25
MAX_RETRY_DELAY_S = 15.0
SLOW_DELIVERY_S = 5.0
"""An attempt that is still in progress after this time is reported as an error."""
POLL_INTERVAL_S = 0.25
CLOSE_TIMEOUT_S = 2.0
MAX_REJECTIONS = 2
"""The number of times that a destination must reject a record's content before it is skipped."""
SKIP_NOTICE_DURATION_S = 600.0
"""How long `error_message` reports skipped records after the last one was skipped."""


class DeliveryError(Exception):
    """A failed attempt to deliver a record.

    Args:
        message: The cause. It is displayed and journalled, so it must not contain a secret.
        is_content_rejected: Whether the destination will never accept this particular record.
    """

    def __init__(self, message: str, is_content_rejected: bool = False) -> None:
        super().__init__(message)
        self.is_content_rejected = is_content_rejected


def create_client_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Create a TLS context that trusts `ca_file`, or the system's trust store if that is None.

    Raises:
        SiteError: `ca_file` cannot be loaded.
    """
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise SiteError(f"ca_file {ca_file}: {error.strerror}") from error
    # Python 3.13 enables this flag, which rejects the CA that `openssl req -x509` creates because
    # it has no key usage extension. The chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class DeliveryWorker:
    """A thread that delivers journal records, and retries failures with exponential backoff.

    Later records always wait. A record is skipped only if the destination rejects its content.

    Args:
        name: The output's name, under which the journal stores its position.
        journal: The source of the records.
        deliver_record: Sends one record. It must return only when the destination has accepted the
            record, and otherwise raise `DeliveryError`.
        get_delay_s: If given, it returns the time for which to wait before sending a record.
    """

    def __init__(
        self,
        name: str,
        journal: Journal,
        deliver_record: Callable[[Record], None],
        get_delay_s: Callable[[Record], float] | None = None,
    ) -> None:
        self._get_delay_s = get_delay_s
        self._name = name
        self._journal = journal
        self._deliver_record = deliver_record
        self._failure_message: str | None = None
        self._attempt_started_at_s: float | None = None
        self._skip_timer = FaultTimer()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"dasedge-{name}", daemon=True)
        self._thread.start()

    @property
    def error_message(self) -> str | None:
        """The reason that delivery is failing or has recently skipped a record, or None."""
        if not self._thread.is_alive():
            return "the delivery thread has stopped"
        now_s = time.monotonic()
        started_at_s = self._attempt_started_at_s
        if failure_message := self._failure_message:
            return failure_message
        if skip_message := self._skip_timer.get_message(now_s):
            return skip_message
        if started_at_s is not None and now_s - started_at_s > SLOW_DELIVERY_S:
            return f"the destination has not responded within {SLOW_DELIVERY_S:g} s"
        return None

    def close(self) -> None:
        """Stop the thread. Records that cannot be sent now are delivered after the next start."""
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            revision = self._journal.revision
            if entries := self._journal.read_undelivered_entries(self._name):
                if not self._deliver_or_skip_record(entries[0].record):
                    return
                self._journal.mark_delivered(self._name, entries[0])
                self._failure_message = None
            elif self._closing.is_set():
                return
            else:
                self._journal.wait_for_change(revision, POLL_INTERVAL_S)

    def _deliver_or_skip_record(self, record: Record) -> bool:
        """Retry `record` until it is delivered or skipped. Return False if closed before that."""
        delay_s = self._get_delay_s(record) if self._get_delay_s else 0
        if delay_s > 0 and self._closing.wait(delay_s):
            return False

        rejection_count = 0
        retry_delay_s = MIN_RETRY_DELAY_S
        while error := self._try_delivery(record):
            # A rejection leaves the message constant, because each change of it publishes a fault
            # record, which the destination might also reject.
            self._failure_message = None if error.is_content_rejected else str(error)
            rejection_count += error.is_content_rejected
            if rejection_count == MAX_REJECTIONS:
                self._report_skipped_record(record, error)
                break
            if self._closing.wait(retry_delay_s):
                return False
            retry_delay_s = min(MAX_RETRY_DELAY_S, 2 * retry_delay_s)
        return True

    def _try_delivery(self, record: Record) -> DeliveryError | None:
        """Send `record` once, and return the error if that fails."""
        self._attempt_started_at_s = time.monotonic()
        try:
            self._deliver_record(record)
        except DeliveryError as error:
            return error
        finally:
            self._attempt_started_at_s = None
        return None

    def _report_skipped_record(self, record: Record, error: DeliveryError) -> None:
        """Start or extend the skip notice, which describes only the first skipped record."""
        identifier = record.get("id", record.get("kind", "record"))
        message = (
            "records that the destination persistently rejects are skipped, starting with one "
            f"for {record['type']} {identifier} ({error}). They remain in the journal"
        )
        self._skip_timer.report_fault(message, time.monotonic(), SKIP_NOTICE_DURATION_S)
