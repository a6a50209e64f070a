"""Test the limit on int8 accuracy loss, and the errors that `edge-export` reports."""

from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from calibration.scoring.score import Score
from edge import DasedgeError
from export.command import main as export_command
from export.split_scores import check_int8_loss
from tests.helpers import assert_one_line_error


def make_score(example_count, miss_count):
    """Make the score of `example_count` threats, of which `miss_count` were missed."""
    score = Score()
    for index in range(example_count):
        predicted = set() if index < miss_count else {"hammer"}
        score.add_outcome({"hammer"}, predicted)
    return score


@pytest.mark.parametrize(
    ("example_count", "additional_miss_count", "is_rejected"),
    [(100, 2, False), (100, 3, True), (1000, 5, False), (1000, 6, True)],
)
def test_int8_loss_is_limited_to_half_a_point_or_two_examples(
    example_count, additional_miss_count, is_rejected
):
    float_score = make_score(example_count, miss_count=1)
    int8_score = make_score(example_count, miss_count=1 + additional_miss_count)
    if is_rejected:
        with pytest.raises(DasedgeError, match="below float accuracy"):
            check_int8_loss(float_score, int8_score)
    else:
        assert check_int8_loss(float_score, int8_score) is None


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["tunel"], "perimeter, teresnet-paper"),
        (["tunnel", "--set=training.epoch=3"], "unknown field `epoch`"),
        (["teresnet-paper", "--set=network.kernel=4"], "odd"),
        (["tunnel", "--set=targets=['machinery']"], "not learnt"),
        (["tunnel", "--set=targets=['drill']"], "others need --data"),
        (["tunnel", "--sounds=."], "is for perimeter and events"),
        (["events", "--sounds=."], "needs soils/"),
        (["tunnel", "--set=oops"], "--set oops"),
        (["tunnel", "--data=."], "line 2"),
        (["events", "--data=.", "--sounds=."], "not both"),
        (["perimeter", "--background=."], "holds no recordings"),
        (["wpd-paper", "--set=front_end.wavelet='db99'"], "db99"),
        (["wpd-paper", "--set=front_end.bands=[64]"], "0 to 63"),
    ],
)
def test_failed_export_prints_one_line_and_preserves_existing_output(
    tmp_path, arguments, expected_text, monkeypatch
):
    (tmp_path / "labels.csv").write_text("file,label\nabsent.wav,hammer\n")
    output_path = tmp_path / "existing"
    output_path.write_text("original content")
    monkeypatch.chdir(tmp_path)

    result = CliRunner().invoke(export_command, [*arguments, f"--out={output_path.name}"])

    process_result = SimpleNamespace(returncode=result.exit_code, stderr=result.stderr)
    assert_one_line_error(process_result, expected_text)
    assert output_path.read_text() == "original content"
