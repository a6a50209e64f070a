"""Tests that a small file whose parsed form would exhaust memory is rejected before parsing."""

import tracemalloc

import pytest

from calibration.data.tables import read_table
from edge.core.errors import DasedgeError
from edge.recordings.readers import open_recording
from edge.site.route_file import read_route
from edge.site.site_file import read_site


@pytest.mark.parametrize(
    ("read_file", "make_text", "expected_message"),
    [
        (read_site, lambda: ".".join("a" * 20_000) + "=1", "32 parts"),
        (read_site, lambda: f"a = [{'[],' * 1_000_000}]", "500,000 items"),
        (lambda path: read_route(path, 0), lambda: f"[{'[1,2],' * 2_000_000}]", "4,000,000 items"),
        (open_recording, lambda: "1\n" * 10_000_001, "10,000,000 rows"),
        (open_recording, lambda: "1," * 5_000_000, "longer than 4 MB"),
        (lambda path: read_table(path, ["a"], ["a"]), lambda: "a" + "," * 3_000_000, "2,000,000"),
    ],
)
def test_file_over_limit_is_rejected_with_bounded_memory(
    tmp_path, read_file, make_text, expected_message
):
    path = tmp_path / "a.csv"
    path.write_text(make_text())

    tracemalloc.start()
    with pytest.raises(DasedgeError, match=expected_message):
        read_file(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 100e6
