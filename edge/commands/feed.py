"""`edge-daemon feed`: sends recordings or a simulated scene, to test a daemon without a sensor."""

import threading
import time
from pathlib import Path

import click

from edge.commands import common
from edge.core.limits import MAX_CHANNELS
from edge.core.table_cells import TableLocale
from edge.feeds.decoders.native import HEADER_BYTES, MAX_FRAME_BYTES
from edge.feeds.sender import ETHERNET_DATAGRAM_BYTES, LinkImpairment, SendTotals, send_blocks
from edge.recordings.channel_files import merge_channel_files
from edge.recordings.concatenation import concatenate_recordings
from edge.recordings.discovery import resolve_recording_paths
from edge.recordings.recording import FileOptions
from edge.simulate.scenes import SCENE_FACTORIES
from edge.site.feed_url import parse_feed_url


@click.command(cls=common.Command)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option(
    "--to", "url", required=True, metavar="URL", help="The feed's URL, as given to run --feed."
)
@common.file_rate_option
@common.dataset_option
@common.add_locale_options
@click.option(
    "--speed",
    type=common.FiniteFloatRange(0.001, 1e6),
    default=1.0,
    help="The playback speed, as a multiple of real time.",
)
@click.option(
    "--loss",
    "loss_fraction",
    type=common.FRACTION,
    default=0.0,
    help="The fraction of packets to drop.",
)
@click.option(
    "--reorder",
    "reorder_fraction",
    type=common.FRACTION,
    default=0.0,
    help="The fraction of packets to send out of order.",
)
@click.option(
    "--corrupt",
    "corruption_fraction",
    type=common.FRACTION,
    default=0.0,
    help="The fraction of packets to truncate or alter.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    help="The random seed for the scene, and for --loss, --reorder and --corrupt.",
)
@click.option(
    "--channels",
    "channel_count",
    type=click.IntRange(1, MAX_CHANNELS),
    help="The channel count of a simulated scene.",
)
@click.option(
    "--duration",
    "duration_s",
    type=common.FiniteFloatRange(1, 1e6),
    help="The duration of a simulated scene, in seconds.",
)
@click.option(
    "--frame-bytes",
    type=click.IntRange(HEADER_BYTES + 4, MAX_FRAME_BYTES),
    default=ETHERNET_DATAGRAM_BYTES,
    show_default=True,
    help="The maximum size of a frame, in bytes.",
)
def feed(
    sources: tuple[str, ...],
    url: str,
    rate_hz: float | None,
    dataset: str | None,
    locale: TableLocale,
    speed: float,
    loss_fraction: float,
    reorder_fraction: float,
    corruption_fraction: float,
    seed: int,
    channel_count: int | None,
    duration_s: float | None,
    frame_bytes: int,
) -> None:
    """Send recordings or a simulated scene as a live feed.

    SOURCE is either the name of a scene (tunnel, perimeter or events), or files and directories,
    which are sent in sequence.
    """
    scene_options = {"channels": channel_count, "duration_s": duration_s}
    scene_options = {name: value for name, value in scene_options.items() if value is not None}
    if len(sources) == 1 and sources[0] in SCENE_FACTORIES:
        scene = SCENE_FACTORIES[sources[0]](seed, **scene_options)
        if rate_hz not in (None, scene.rate_hz):
            raise click.UsageError(
                f"--rate is {rate_hz:g} Hz, but this scene runs at {scene.rate_hz:g} Hz; "
                "omit --rate"
            )
        rate_hz = scene.rate_hz
        blocks = scene.blocks()
    else:
        if scene_options:
            raise click.UsageError("--channels and --duration apply only to simulated scenes")
        paths = [path for source in sources for path in resolve_recording_paths(Path(source))]
        recording = concatenate_recordings(
            merge_channel_files(paths),
            FileOptions(rate_hz, dataset=dataset, locale=locale),
            should_sort_by_time=Path(sources[0]).is_dir(),
        )
        rate_hz = recording.info.rate_hz
        blocks = recording.iter_blocks()

    stop_event = threading.Event()
    common.install_stop_handlers(stop_event.set)
    impairment = LinkImpairment(loss_fraction, reorder_fraction, corruption_fraction, seed)
    start_s = time.monotonic()
    totals = SendTotals()
    for totals in send_blocks(  # noqa: B007 (the last value is printed after the loop)
        blocks,
        rate_hz=rate_hz,
        url=parse_feed_url(url),
        speed=speed,
        impairment=impairment,
        frame_bytes=frame_bytes,
    ):
        if stop_event.is_set():
            break

    elapsed_s = time.monotonic() - start_s
    click.echo(
        f"Sent {totals.sample_count / rate_hz:,.1f} s of samples in {elapsed_s:,.1f} s: "
        f"{totals.packet_count:,} packets, {totals.byte_count:,} bytes"
    )
