"""Markdown tables, printed row by row as the measurements finish."""

from collections.abc import Sequence

from benchmarks.timing import Measurement


def print_header(*columns: object) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def format_comparison(values: Sequence[float], template: str = "{:.2f} s") -> str:
    """Format `[current]`, or `[current, baseline]` with the ratio current / baseline."""
    if len(values) == 1:
        return template.format(values[0])
    current, baseline = values
    ratio = f", {current / baseline:.3f}×" if baseline else ""
    return f"{template.format(current)} (baseline {template.format(baseline)}{ratio})"


def format_seconds(measurements: Sequence[Measurement]) -> str:
    return format_comparison([measurement.seconds for measurement in measurements])


def format_time_and_memory(measurements: Sequence[Measurement]) -> str:
    megabytes = [measurement.peak_megabytes for measurement in measurements]
    return f"{format_seconds(measurements)}, {format_comparison(megabytes, '{:,.0f} MB')}"
