"""A run's record as Markdown tables and as a plot."""

from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PLOTTED = (
    "allocating cast int8",
    "allocating cast mxfp8",
    "allocating cast mxfp4",
    "int8 × int8 (1, 4096, 4096)",
    "int8 × int8 (32, 768, 3072)",
    "int8 × int8 (512, 4096, 4096)",
    "allocating cast nvfp4",
    "quantized weights (1, 4096, 4096)",
    "quantized weights (512, 4096, 4096)",
)
PLOTTED_FORMATS = ("fp32", "int8", "fp8", "mxfp8", "int4", "int4_zp", "nf4", "mxfp4", "nvfp4")


def table(rows: list[list[str]]) -> str:
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def thread_columns(record: Record) -> list[str]:
    return [f"{threads} thread{'s' * (threads > 1)}" for threads in record["threads"]]


def targets(record: Record) -> str:
    """One row for each target, with its range over formats and dtypes."""
    grouped = defaultdict(list)
    for entry in record["targets"]:
        grouped[entry["work"]].append(entry)
    rows = [["work", "reading", "target", *thread_columns(record), "missed by"]]
    for work, entries in grouped.items():
        cells = []
        for threads in record["threads"]:
            values = [entry["value"] for entry in entries if entry["threads"] == threads]
            ends = dict.fromkeys(figure(end(values)) for end in (min, max) if values)
            cells.append(" to ".join(ends))
        missed = dict.fromkeys(entry["subject"] for entry in entries if not entry["met"])
        rows.append([work, entries[0]["better"], entries[0]["goal"], *cells, "; ".join(missed)])
    return table(rows)


def times(record: Record) -> str:
    cells = defaultdict(dict)
    for race in record["races"]:
        for result in race["results"]:
            text = result["failure"] or figure(result["seconds"] * 1e3)
            if result["wrong"]:
                text += f" WRONG by {result['error']:.1%}"
            cells[race["title"], result["name"]][race["threads"]] = text.replace("|", "/")
    rows = [[*key, *by_threads.values()] for key, by_threads in cells.items()]
    return table([["work", "contender", *(f"{column}, ms" for column in thread_columns(record))], *rows])


def markdown(record: Record) -> str:
    note = 'Rows marked "against" give how many times as fast qkernels is.'
    return f"{times(record)}\n\n{note}\n\n{targets(record)}\n"


def plot(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    races = {
        race["title"]: race["results"] for race in record["races"] if race["threads"] == record["threads"][0]
    }
    sheet = Figure(figsize=(13, 9), layout="constrained")
    panels = sheet.subplots(3, 3, height_ratios=(1, 1.3, 2.6)).flat
    for title, panel in zip(PLOTTED, panels, strict=True):
        results = [result for result in races.get(title, []) if result["seconds"]]
        if title.startswith("quantized"):
            results = [result for result in results if result["is_peer"] or result["name"] in PLOTTED_FORMATS]
        panel.set_visible(bool(results))
        if not results:
            continue
        ours = [index > 0 and not result["is_peer"] for index, result in enumerate(results)]
        names = [
            "qkernels " * is_ours + result["name"] for is_ours, result in zip(ours, results, strict=True)
        ]
        speeds = [results[0]["seconds"] / result["seconds"] for result in results]
        bars = panel.barh(names, speeds, color=["#1f6fb2" if is_ours else "#aaaaaa" for is_ours in ours])
        labels = [f"{speed:.2f}" + " (wrong)" * r["wrong"] for speed, r in zip(speeds, results, strict=True)]
        panel.bar_label(bars, labels, padding=3, fontsize=9)
        panel.set_title(title, fontsize=10, loc="right")
        panel.set(xticks=[], xlim=(0, 1.25 * max(speeds)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    where = f"{record['machine']['processor']}, {thread_columns(record)[0]}"
    sheet.suptitle(f"Speed relative to each panel's first bar; more is faster. {where}")
    sheet.savefig(path, dpi=90)
