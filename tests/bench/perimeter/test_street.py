"""The shipped `perimeter` model detects the threat suite's scenes in a real street recording."""

from bench.perimeter.street import measure_street_detection


def test_threats_are_detected_in_street_noise_with_few_nuisance_alarms(real_data, perimeter):
    rows = measure_street_detection(perimeter, real_data, scale=0.04)
    values = {row.what: row.value for row in rows}

    for scene_name in ("quick blows", "slow blows", "breakers", "engines"):
        assert values[f"Street: {scene_name} detected at +15 dB"] >= 70
        assert values[f"Quiet line: {scene_name} detected at +35 dB"] == 100
    assert values["Street: position error, median"] < 10
    assert values["Street: nuisance alarms per 30 minutes, measured over 8 minutes"] <= 5
    assert values["Street: fresh starts with a nuisance alarm in the first minute, of 4"] <= 25
    assert "Street, STA/LTA trigger: quick blows detected at +15 dB" in values
