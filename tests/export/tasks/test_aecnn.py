"""Exports `aecnn-paper` from a small data set in the BJTU layout, to test the whole task."""

import itertools

import numpy as np

from edge import load_model
from tests.export.checks import assert_fully_delegated_int8, run_export


def write_bjtu_data_set(directory):
    """Write two classes on two days. Each session's first clip is in the test split."""
    rng = np.random.default_rng(0)
    label_lines = {"train": [], "test": []}
    clip_keys = itertools.product(range(2), range(2), range(3), range(8))
    for day, class_index, session, clip_index in clip_keys:
        split = "test" if clip_index == 0 else "train"
        class_directory = ("01_background", "02_dig")[class_index]
        file_name = f"22010{day}_{class_index}{session}_single_data_{clip_index}.npy"
        path = directory / split / class_directory / file_name
        path.parent.mkdir(parents=True, exist_ok=True)

        # Only the digging class contains the tone.
        tone = class_index * 200 * np.sin(np.arange(1600))[:, None]
        np.save(path, (rng.normal(8000, 9, (1600, 3)) + tone).astype("u2"))
        label_lines[split].append(f"/{class_directory}/{file_name} {class_index}\r\n")

    for split, lines in label_lines.items():
        (directory / split / "label.txt").write_text("".join(lines))


def test_export_fits_bjtu_data_and_reports_official_split_and_day_folds(tmp_path):
    write_bjtu_data_set(tmp_path)
    bundle_path = tmp_path / "paper.dasedge"

    result = run_export(
        "aecnn-paper",
        f"--data={tmp_path}",
        f"--out={bundle_path}",
        "--set=training.epochs=12",
        "--set=training.batch_size=4",
        "--set=training.learning_rate=0.001",
    )

    assert result.returncode == 0, result.stderr
    manifest = load_model(bundle_path).manifest
    assert manifest.labels == ("digging",)
    assert manifest.front_end.feature_shape == (100, 16, 3)
    assert manifest.quality["test_accuracy"] > 0.9
    assert_fully_delegated_int8(bundle_path)

    report = (tmp_path / "paper.html").read_text()
    for expected_text in (
        "Official",
        "Days 220100",
        "Days 220101",
        "best test epoch",
        "Attention",
        "t-SNE",
    ):
        assert expected_text in report
    # The text before the first embedded image refers to no external resource.
    assert "http" not in report.partition("base64")[0]
