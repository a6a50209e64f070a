"""Test that each paper's claims get verdicts from training on generated data in its layout.

Each `write_*` function writes a data set, and returns the `edge-export` options for it.
"""

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.io import savemat

from bench.harness import process
from bench.papers.claims import DIFFERS, REPRODUCED, TOO_FEW_EXAMPLES, load_papers
from bench.papers.measure import PaperData, evaluate_paper
from tests.export.checks import run_export

BJTU_CLASSES = ("01_background", "02_dig", "03_knock", "04_water", "05_shake", "06_walk")


def write_single_windows(data_directory, rng):
    """Write one window per file, with as many test windows as the TEResNet paper has."""
    for split, window_count in (("train", 200), ("test", 417)):
        for index in range(window_count):
            label = ("background", "hammer")[index % 2]
            window = rng.normal(0, 1, 512)
            onset_index = rng.integers(50, 300)
            if label == "hammer":
                window[onset_index:] *= 1 + 30 * np.exp(-np.arange(512 - onset_index) / 30)

            label_directory = data_directory / split / label
            label_directory.mkdir(parents=True, exist_ok=True)
            np.save(label_directory / f"{index}.npy", window)
    return ["--rate=4000", "--set=training.learning_rate=0.003"]


def write_tiles(data_directory, rng):
    """Write tiles with a quarter of the length and of the channels of the paper's tiles."""
    burst_interval_samples = {"digging": 700, "step": 250, "noise": 1500}
    burst_frequency_hz = {"digging": 20, "step": 35, "noise": 0}
    for split, tile_count in (("train", 90), ("test", 30)):
        for index in range(tile_count):
            label = ("digging", "step", "noise")[index % 3]
            tile = rng.normal(0, 20, (1600, 32))
            burst = 400 * np.sin(np.arange(100) * burst_frequency_hz[label] / 159)
            for start_index in range(100, 1500, burst_interval_samples[label]):
                tile[start_index : start_index + 100, 10:20] += burst[:, None]

            label_directory = data_directory / split / label
            label_directory.mkdir(parents=True, exist_ok=True)
            np.save(label_directory / f"{index}.npy", tile.astype("i2"))

    settings = [
        "front_end={length_samples=1600,stride_samples=1600,tile_channels=32}",
        "training={epochs=20,batch_size=8}",
        "prefilter={components=[2],degrees=[1]}",
    ]
    return ["--rate=1000", "--spacing=1.6", *(f"--set={setting}" for setting in settings)]


def write_bjtu_clips(data_directory, rng):
    """Write clips with a sixth of the length and a quarter of the channels of the paper's clips."""
    for split, clips_per_class in (("train", 10), ("test", 2)):
        split_directory = data_directory / split
        label_lines = []
        for class_index, clip_index in np.ndindex(6, clips_per_class):
            class_name = BJTU_CLASSES[class_index]
            file_name = f"22010{clip_index % 5}_{class_index}_single_data_{clip_index}.mat"
            tone = 300 * np.sin(class_index * np.arange(1600) / 2)
            clip = rng.normal(8000, 9, (1600, 3)) + tone[:, None]

            (split_directory / class_name).mkdir(parents=True, exist_ok=True)
            savemat(split_directory / class_name / file_name, {"data": clip.astype("u2")})
            label_lines.append(f"/{class_name}/{file_name} {class_index}\n")
        (split_directory / "label.txt").write_text("".join(label_lines))
    return ["--set=training={epochs=25,batch_size=6,learning_rate=0.001}"]


def export_in_this_process(_module, *arguments):
    """Replace `measure_command`, whose subprocess would spend most of its time on imports."""
    result = run_export(*arguments)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("recipe", "write_data_set", "is_headline_reproduced"),
    [
        ("teresnet-paper", write_single_windows, True),
        ("wpd-paper", write_tiles, False),
        ("aecnn-paper", write_bjtu_clips, False),
    ],
)
def test_every_claim_of_default_variant_gets_verdict(
    tmp_path, monkeypatch, recipe, write_data_set, is_headline_reproduced
):
    monkeypatch.setattr(process, "measure_command", export_in_this_process)
    data_directory = tmp_path / "data"
    export_options = write_data_set(data_directory, np.random.default_rng(0))
    paper_data = PaperData(data_directory, tmp_path, tuple(export_options))
    paper = load_papers()[recipe]
    claims = [claim for claim in paper.claims if claim.needs_data and not claim.variant]

    findings = evaluate_paper(recipe, replace(paper, claims=claims), paper_data)

    assert {finding.verdict for finding in findings} <= {REPRODUCED, DIFFERS, TOO_FEW_EXAMPLES}
    (headline_finding,) = (finding for finding in findings if finding.headline)
    assert headline_finding.paper_recipe > 90
    assert (headline_finding.verdict == REPRODUCED) == is_headline_reproduced
