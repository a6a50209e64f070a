"""Serves the daemon's status as Prometheus metrics, which docs/outputs.md lists.

The metrics are computed from the latest status on each scrape, so they cost nothing in between.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from edge.core.faults import FAULT_KINDS
from edge.core.records import SEVERITIES
from edge.outputs.interface import OutputContext, Status
from edge.outputs.loop_thread import format_url_host
from edge.site.output_settings import Listener


class PrometheusOutput(Collector):
    """An HTTP server for `/metrics`, and the collector that provides its metrics."""

    error_message = None

    def __init__(self, settings: Listener, context: OutputContext) -> None:
        self._context = context
        registry = CollectorRegistry()
        registry.register(self)
        self._server, _ = start_http_server(settings.port, settings.host, registry)
        self.address = f"http://{format_url_host(settings.host)}:{self._server.server_port}/metrics"

    def close(self) -> None:
        """Stop the server, and close its socket."""
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        """Yield every metric family, from one snapshot of the status."""
        status = self._context.get_status()
        labels = {"version": status.version, "site": self._context.site_name}
        yield InfoMetricFamily("dasedge_build", "The software's version and the site", labels)
        yield from _iter_counters(status)
        yield from _iter_gauges(status)
        yield from _iter_labelled_gauges(status)


def _iter_counters(status: Status) -> Iterator[Metric]:
    """Yield a counter for each cumulative count that the feed can provide."""
    counts = {name: count for name, count in vars(status.feed).items() if name != "channels"}
    counts |= {
        "alarms": status.alarms,
        "windows": status.windows,
        "windows_passed_gate": status.windows_passed_gate,
    }
    for name, count in counts.items():
        if count is not None:
            help_text = f"The {name} field of the summary record"
            yield CounterMetricFamily(f"dasedge_{name}", help_text, count)


def _iter_gauges(status: Status) -> Iterator[Metric]:
    gauges = (
        ("up", "Whether detection is running", status.is_live),
        ("channels", "Number of channels on the feed", status.feed.channels or 0),
        ("load_ratio", "Fraction of the time that the detector is busy", status.load),
        ("watched_ratio", "Fraction of armed channels that are monitored", status.watched_share),
        ("open_alarms", "Number of open warning and critical alarms", status.open_alarms),
        ("clock_trusted", "Whether the clock is trusted for schedules", status.clock_trusted),
        ("commissioned", "Whether an operator has accepted the baseline", status.commissioned),
        ("latency_seconds", "Age of the latest analysed sample", status.latency_s),
        ("temperature_celsius", "Temperature of the board", status.temperature_c),
        ("throttled", "Whether the board has lowered its speed", status.throttled),
    )
    for name, help_text, value in gauges:
        if value is not None:
            yield GaugeMetricFamily(f"dasedge_{name}", help_text, value)


def _iter_labelled_gauges(status: Status) -> Iterator[Metric]:
    alarm_zones = status.alarm_zones
    fault_counts = Counter(status.fault_severities.values())
    yield _build_labelled_gauge(
        name="severity_alarms",
        help_text="Number of alarms of this severity that have not ended",
        label_name="severity",
        values={severity: status.open_severities.get(severity, 0) for severity in SEVERITIES},
    )
    yield _build_labelled_gauge(
        name="severity_faults",
        help_text="Number of open faults of this severity",
        label_name="severity",
        values={severity: fault_counts[severity] for severity in SEVERITIES[1:]},
    )
    yield _build_labelled_gauge(
        name="fault",
        help_text="Whether a fault of this kind is open",
        label_name="kind",
        values={kind: kind in status.faults for kind in FAULT_KINDS},
    )
    yield _build_labelled_gauge(
        name="output_up",
        help_text="Whether this output has no error",
        label_name="output",
        values={name: not error_message for name, error_message in status.outputs.items()},
    )
    yield _build_labelled_gauge(
        name="zone_alarm",
        help_text="Whether this zone has an open alarm",
        label_name="zone",
        values={zone: zone in alarm_zones for zone in status.zones},
    )
    yield _build_labelled_gauge(
        name="zone_armed",
        help_text="Whether this zone is armed",
        label_name="zone",
        values={zone: zone not in status.off_watch for zone in status.zones},
    )
    yield _build_labelled_gauge(
        name="sensitivity_loss_db",
        help_text="Highest rise of in-band noise above the baseline in this zone",
        label_name="zone",
        values=status.sensitivity_loss_db,
    )
    yield _build_labelled_gauge(
        name="desensitised_ranges",
        help_text="Number of channel ranges that a site bundle has desensitised, by cause",
        label_name="cause",
        values=Counter(channel_range["cause"] for channel_range in status.desensitised),
    )


def _build_labelled_gauge(
    name: str, help_text: str, label_name: str, values: Mapping[str, float]
) -> Metric:
    """Build a gauge that has one sample for each label value in `values`."""
    family = GaugeMetricFamily(f"dasedge_{name}", help_text, labels=[label_name])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
