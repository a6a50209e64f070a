"""Reduces the fixed sample sizes of an export, which would dominate the tests' short trainings."""

import pytest

SAMPLE_SIZES = {
    "export.report.page.MAX_PLOTTED_EXAMPLES": 40,
    "export.tasks.perimeter.task.CALIBRATION_STRIP_COUNT": 16,
    "export.tasks.teresnet.SIMULATED_SITE_COUNT": 40,
    "export.tasks.tunnel.examples.NOISE_BANK_SIZE": 90,
    "export.tasks.tunnel.task.CALIBRATION_STRIP_COUNT": 64,
    "export.tasks.tunnel.task.SITE_CLIP_COUNT": 200,
}


@pytest.fixture(autouse=True)
def _reduce_sample_sizes(monkeypatch):
    for name, size in SAMPLE_SIZES.items():
        monkeypatch.setattr(name, size)
