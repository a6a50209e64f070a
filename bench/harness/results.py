"""Collect a benchmark run's results, and format them as JSON, Markdown or HTML.

`format_comparison` compares the saved results of two runs, such as runs on different machines.
"""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bench.harness.rows import ROW_HEADER, TARGET_COLUMN, Row, format_quantity
from bench.papers import claims
from calibration.report.page import HtmlPage
from edge.core.errors import DataError
from edge.core.files import write_text
from edge.core.text import format_table

HEADLINE_NAMES = ("Accuracy", "Parameters", "FLOPs", "Latency")
"""The claims of each paper that the summary shows, as values of `Claim.headline`."""
SUMMARY_HEADER = ("Paper", "Claim", *claims.VALUE_COLUMNS, "Verdict")
COMPARISON_HEADER = ("Model", "Measurement", "First", "Second", "Second / first")
CHART_UNIT_BY_SUBSTRING = {", p50": "ms", " alone, ": "ms", "per core": ""}
"""The HTML report has a bar chart of each model's rows whose labels contain one of these keys."""
MARKDOWN_INTRODUCTION = (
    "`edge-bench` generates this page, and [Benchmarks](benchmarks.md) describes the methods. An "
    "indented label refers to the nearest row above it that is not indented."
)
TEXT_WIDTH = 100


class Table(NamedTuple):
    """One section of a report."""

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass
class Results:
    """The results of one run of `edge-bench`."""

    machine: dict[str, str]
    """The result of `describe_machine`."""
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """The measurements by section title, which is a model's name or "Limits"."""
    simulated_models: set[str] = field(default_factory=set)
    """The names of the models that were trained only on simulated data."""
    findings: dict[str, list[claims.Finding]] = field(default_factory=dict)
    """Each paper's evaluated claims, by recipe name."""
    has_targets: bool = True
    """Whether the tables have a column for targets. It is false for a user's model."""

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """Yield the JSON records: one for the machine, one per row, and one per claim."""
        yield {"type": "machine", **self.machine}

        for model_name, rows in self.rows.items():
            for row in rows:
                yield {
                    "type": "row",
                    "model": model_name,
                    "simulated_model": model_name in self.simulated_models,
                    **asdict(row),
                    "value": float(row.value),
                    "met": row.is_target_met,
                }

        for findings in self.findings.values():
            for finding in findings:
                yield {"type": "claim", **asdict(finding)}

    def iter_summary_tables(self) -> Iterator[Table]:
        """Yield a one-screen table of the papers' headline claims, if any claims were evaluated."""
        if not self.findings:
            return

        papers = claims.load_papers()
        rows = []
        for recipe, findings in self.findings.items():
            findings_by_headline = {finding.headline: finding for finding in findings}
            for headline in HEADLINE_NAMES:
                finding = findings_by_headline[headline]
                title = papers[recipe].title if headline == HEADLINE_NAMES[0] else ""
                verdict = finding.verdict.replace(claims.UNCHECKABLE, "needs its data")
                rows.append([title, headline, *finding.formatted_values, verdict])

        caption = self._format_summary_caption([papers[recipe] for recipe in self.findings])
        yield Table("The papers", caption, SUMMARY_HEADER, rows)

    def _format_summary_caption(self, papers: list[claims.Paper]) -> str:
        verdict_counts = Counter(
            finding.verdict for findings in self.findings.values() for finding in findings
        )
        verdicts = "; ".join(f"{count} {name}" for name, count in verdict_counts.most_common())
        shipped_models = ", ".join(f"{paper.shipped} for {paper.title}" for paper in papers)
        paper_hardware = "; ".join(paper.hardware.partition(";")[0] for paper in papers)
        # The caption is terse so that the summary fits a terminal of 24 lines.
        return (
            f"Verdicts on {verdict_counts.total()} claims: {verdicts}. "
            f"Shipped models: {shipped_models}. FLOPs and latency are for one window of each "
            f"network. Times here are on one core of {self.machine['processor']}; "
            f"the papers' are on {paper_hardware}."
        )

    def iter_tables(self) -> Iterator[Table]:
        """Yield every section: the summary, the machine, the measurements and the claims."""
        yield from self.iter_summary_tables()
        yield Table("Machine", "", ("Property", "Value"), list(self.machine.items()))

        is_column_shown = [self.has_targets or name != TARGET_COLUMN for name in ROW_HEADER]
        for title, rows in self.rows.items():
            caption = "Trained on simulated data only." if title in self.simulated_models else ""
            header, *cells = (
                list(compress(row_cells, is_column_shown))
                for row_cells in (ROW_HEADER, *(row.format_cells() for row in rows))
            )
            yield Table(title, caption, header, cells)

        for recipe, findings in self.findings.items():
            yield from _iter_paper_tables(recipe, findings)

    def format_markdown(self, is_detailed: bool = True) -> str:
        """Format every section as Markdown, or only the summary if `is_detailed` is false."""
        tables = self.iter_tables() if is_detailed else self.iter_summary_tables()
        paragraphs = []
        for table in tables:
            paragraphs.append(f"## {table.title}")
            if table.caption:
                paragraphs.append(textwrap.fill(table.caption, TEXT_WIDTH))
            paragraphs.append(format_table(table.header, table.rows))
        return "\n\n".join(paragraphs)

    def write_reports(self, output_directory: Path) -> None:
        """Write `results.json`, `figures.md` and `report.html` to `output_directory`."""
        records_json = msgspec.json.format(msgspec.json.encode(list(self.iter_records())))
        write_text(output_directory / "results.json", records_json.decode())

        introduction = textwrap.fill(MARKDOWN_INTRODUCTION, TEXT_WIDTH)
        markdown = f"# Figures\n\n{introduction}\n\n{self.format_markdown()}\n"
        write_text(output_directory / "figures.md", markdown)

        write_text(output_directory / "report.html", self._render_html())

    def _render_html(self) -> str:
        page = HtmlPage("dasedge benchmarks")
        for table in self.iter_tables():
            page.add_heading(table.title)
            page.add_paragraph(table.caption)
            rows = self.rows.get(table.title, [])
            for substring, unit in CHART_UNIT_BY_SUBSTRING.items():
                bar_values = {row.what: float(row.value) for row in rows if substring in row.what}
                if len(bar_values) > 1:
                    page.add_bar_chart(bar_values, unit)
            page.add_table(table.header, table.rows)
        return page.render_html()


def _iter_paper_tables(recipe: str, findings: list[claims.Finding]) -> Iterator[Table]:
    """Yield the table of a paper's claims, and then the table of its baselines if it has one."""
    paper = claims.load_papers()[recipe]
    caption = (
        f"The paper's hardware: {paper.hardware}. Shipped model: {paper.shipped}. "
        "The JSON records list every claim separately, with its value."
    )
    rows = claims.format_claim_rows(recipe, paper, findings)
    yield Table(f"Claims: {paper.title}", caption, claims.CLAIMS_HEADER, rows)

    baselines = paper.baselines
    if baselines:
        caption = f"These values are quoted from the paper ({baselines.source}), not measured here."
        yield Table(f"Baselines: {paper.title}", caption, baselines.header, baselines.rows)


class _SavedRecord(msgspec.Struct):
    """The fields of a record in `results.json` that a comparison reads."""

    type: str
    processor: str = ""
    model: str = ""
    label: str = msgspec.field(name="what", default="")
    value: float | None = None
    unit: str = ""


class _SavedRun(NamedTuple):
    processor: str
    rows: dict[tuple[str, str, int], _SavedRecord]
    """The key is the model, the label, and the number of that model's earlier rows so labelled."""


def format_comparison(first_path: Path, second_path: Path) -> str:
    """Format a table of the measurements in two `results.json` files, with their ratios.

    Rows are matched by model and label. A row that only one file contains has no ratio.

    Raises:
        DataError: A file cannot be read, or was not written by `edge-bench`.
    """
    first_run = _load_saved_run(first_path)
    second_run = _load_saved_run(second_path)

    table_rows = [["", "Machine", first_run.processor, second_run.processor, ""]]
    for key in first_run.rows | second_run.rows:
        model_name, label, _ = key
        first_row = first_run.rows.get(key)
        second_row = second_run.rows.get(key)
        value_cells = [_format_saved_value(first_row), _format_saved_value(second_row)]
        table_rows.append([model_name, label, *value_cells, _format_ratio(first_row, second_row)])
    return format_table(COMPARISON_HEADER, table_rows)


def _load_saved_run(path: Path) -> _SavedRun:
    try:
        records = msgspec.json.decode(path.read_bytes(), type=list[_SavedRecord])
    except (OSError, msgspec.DecodeError) as error:
        raise DataError(f"{path}: expected a results.json file from edge-bench: {error}") from error

    rows = {}
    label_counts: Counter[tuple[str, str]] = Counter()
    for record in records:
        if record.type == "row":
            occurrence_index = label_counts[record.model, record.label]
            rows[record.model, record.label, occurrence_index] = record
            label_counts[record.model, record.label] += 1

    processor = ", ".join(record.processor for record in records if record.type == "machine")
    return _SavedRun(processor, rows)


def _format_saved_value(row: _SavedRecord | None) -> str:
    if row is None or row.value is None:
        return ""
    return format_quantity(row.value, row.unit)


def _format_ratio(first_row: _SavedRecord | None, second_row: _SavedRecord | None) -> str:
    if first_row is None or not first_row.value:
        return ""
    if second_row is None or second_row.value is None:
        return ""
    return f"{second_row.value / first_row.value:.2f}"
