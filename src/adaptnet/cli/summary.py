"""Reports the result of `train`, `tune` and `resume`."""

import sys

from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.storage.resume_hints import format_shell_path
from adaptnet.sweeps import distributed
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.sweeps.runner import DryRunPlan


def finish_command(result: SweepResult | DryRunPlan, trust: bool) -> None:
    """Print the summary, write an experiment's report, and set the exit status."""
    if distributed.get_rank() > 0:
        return
    reporter = TerminalReporter()
    if isinstance(result, DryRunPlan):
        reporter.print_dry_run_plan(result)
        return
    result.raise_if_diverged()
    reporter.print_final_summary(result)
    if not result.is_successful:
        sys.exit(1)
    job = result.sweep.jobs[0]
    if job.config.figure and "tune" not in job.settings:
        from adaptnet.reporting.report import inspect  # Matplotlib is slow to import.

        report_path = inspect(result.sweep.sweep_directory, trust=trust)
        reporter.print_if_verbose(f"Report:      {format_shell_path(report_path)}")
