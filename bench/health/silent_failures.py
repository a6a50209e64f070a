"""The `drills` part: count silent failures over many fault-injection scenarios.

A silent failure is an attack that raises no alarm while no fault reports its channel.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.harness.rows import Row
from bench.health.scenario import (
    DURATION_S,
    INITIAL_COMMISSION,
    REPORTING_FAULT_KINDS,
    Scenario,
    ScenarioOutcome,
    generate_scenario,
    load_scenario_site,
)
from edge.scan.pool import map_in_forked_processes
from edge.site.loading import LoadedSite

# The seeds are far from those that the tests use, so these scenarios are held out.
FIRST_SEED = 300_000
SCENARIO_COUNT = 1000
HEALTHY_RUN_COUNT = 100
MAX_LISTED_SEEDS = 5


def run_fault_scenarios(model_name: str, is_line: bool, scale: float) -> Iterator[Row]:
    """Yield the number of scenarios with each outcome, and the faults reported on healthy feeds.

    Args:
        model_name: A shipped model's name, or the path of a bundle.
        is_line: Whether the model is for a line, and not for point sensors.
        scale: The workload fraction. The numbers of runs are proportional to its square.
    """
    site = load_scenario_site(model_name, is_line)
    yield from _count_outcomes(site, round(SCENARIO_COUNT * scale**2))
    yield _count_false_faults(site, max(1, round(HEALTHY_RUN_COUNT * scale**2)))


def _count_outcomes(site: LoadedSite, run_count: int) -> Iterator[Row]:
    def classify_seed(seed: int) -> str:
        scenario = generate_scenario(site, seed)
        return scenario.classify_outcome(_run_scenario(scenario))

    seeds = range(FIRST_SEED, FIRST_SEED + run_count)
    outcomes_by_seed = dict(zip(seeds, map_in_forked_processes(classify_seed, seeds), strict=True))
    outcome_counts = Counter(outcomes_by_seed.values())

    data_description = f"simulated: {run_count} runs of at least {DURATION_S} s"
    label = "Fault injection: attacks with neither an alarm nor a fault report"
    silent_seeds = [str(seed) for seed in seeds if outcomes_by_seed[seed] == "silent"]
    seed_text = f"; seeds {', '.join(silent_seeds[:MAX_LISTED_SEEDS])}" if silent_seeds else ""
    yield Row(label, len(silent_seeds), "", data_description + seed_text, under=1)
    labels_by_outcome = {
        "alarm": "  attacks that raised an alarm",
        **{
            kind: f"  missed attacks on a channel that `{kind}` reported"
            for kind in REPORTING_FAULT_KINDS
        },
        "commissioned": "  missed attacks on a channel that `commission` listed as accepted",
    }
    for outcome_name, label in labels_by_outcome.items():
        yield Row(label, outcome_counts[outcome_name], "", data_description)


def _count_false_faults(site: LoadedSite, run_count: int) -> Row:
    def count_fault_records(seed: int) -> int:
        scenario = generate_scenario(site, seed, [INITIAL_COMMISSION])
        records = _run_scenario(scenario).records
        is_commissioned = any(record["type"] == "commissioned" for record in records)
        return sum(record["type"] == "fault" for record in records) + (not is_commissioned)

    seeds = range(FIRST_SEED, FIRST_SEED + run_count)
    fault_record_count = sum(map_in_forked_processes(count_fault_records, seeds))
    data_description = f"simulated: {run_count} runs of {DURATION_S} s, each with an attack"
    label = "Faults and failed commissionings on a healthy feed"
    return Row(label, fault_record_count, "", data_description, under=1)


def _run_scenario(scenario: Scenario) -> ScenarioOutcome:
    with tempfile.TemporaryDirectory() as state_directory:
        return scenario.run(Path(state_directory))
