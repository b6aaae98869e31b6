"""Formats the `adaptnet resume` command that messages suggest."""

import os
import shlex
from pathlib import Path

from adaptnet.config import Config
from adaptnet.storage.job_source import IN_MEMORY_DATA_NAME


def format_shell_path(path: Path) -> str:
    """Quote `path` for a shell, relative to the working directory if it is inside it."""
    # Under hydra.job.chdir, the run directory is this process's working directory, not the shell's.
    is_descendant = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return shlex.quote(os.path.relpath(path) if is_descendant else str(path))


def format_resume_command(directory: Path, *configs: Config) -> str:
    trust_flag = " --trust" if any(config.custom_code_paths for config in configs) else ""
    return f"adaptnet resume {format_shell_path(directory)}{trust_flag}"


def format_retry_hint(directory: Path, *configs: Config) -> str:
    if configs[0].data.name == IN_MEMORY_DATA_NAME:
        return "After fixing the cause, train again in another directory."
    return f"After fixing the cause, continue with: {format_resume_command(directory, *configs)}"
