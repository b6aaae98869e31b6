"""Adapters that pair adaptnet's launcher with other sweepers, and its sweeper with other tasks.

`adaptnet train -m` with both defaults instantiates neither. Every Hydra app imports this module,
so it imports adaptnet only on use.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf


class PackedLauncher(Launcher):
    """Passes each batch of a sweeper plugin to `adaptnet.hydra_app.plugins`."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        if not hasattr(hydra_context, "launch_batch"):
            raise CompactHydraException(
                "hydra/launcher=packed trains adaptnet's jobs, and cannot run another task "
                "function. Use adaptnet train -m, or call adaptnet.train(sweep=...) in your "
                "function."
            )
        self._launch_batch = hydra_context.launch_batch

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._launch_batch(job_overrides, initial_job_idx)


class GridSweeper(Sweeper):
    """Expands a grid, zipped keys or a random sample for another task, such as `tune -m`."""

    config: DictConfig
    launcher: Launcher

    def __init__(self, **options: Any) -> None:
        """Ignore `options`, which `sweep` reads from the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        plugins, self.config = Plugins.instance(), config
        self.launcher = plugins.instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        from adaptnet.hydra_app.grid import build_job_overrides

        batch, directory = build_job_overrides(self.config), Path(self.config.hydra.sweep.dir)
        directory.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(self.config, directory / "multirun.yaml")
        # Reading `return_value` raises the exception of a failed job.
        return [job.return_value for job in self.launcher.launch(batch, initial_job_idx=0)]
