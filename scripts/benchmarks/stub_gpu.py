"""Runs a command as on a GPU whose kernels take no time, which leaves the host's cost.

    python stub_gpu.py cli ARGUMENT...     the arguments of `adaptnet`
    python stub_gpu.py api ARGUMENT...     those of `adaptnet train`, passed to `adaptnet.train`
    python stub_gpu.py loop ARGUMENT...    the arguments of `peers/torch_loop.py`

`STUB_ROWS_PER_RESULT` is the most history rows that a member gets from one `run_steps` call.
"""

import contextlib
import gc
import json
import os
import runpy
import sys
from pathlib import Path

FREE_DEVICE_BYTES = 80 * 10**9


def install_stub_gpu() -> None:
    """Make `trainer.device=cuda` plan and run GPU packs, with a `StubSession` for each."""
    import numpy as np
    import torch

    from adaptnet.backends import devices
    from adaptnet.backends.protocol import Backend, EpochResult, Session

    max_row_count = int(os.environ.get("STUB_ROWS_PER_RESULT", "1"))

    class StubSession(Session):
        """Advances all members together, with falling losses. The weights do not change."""

        epoch = 0

        def run_steps(self, max_evaluation_count):
            spec = self.specs[self.next_index]
            row_count = max(1, min(max_row_count, max_evaluation_count))
            epochs = np.arange(self.epoch, min(self.epoch + row_count, spec.total_epochs)) + 1
            self.epoch = int(epochs[-1])
            shape = len(self.active_indices), len(epochs), len(spec.history_columns)
            rows = np.broadcast_to(epochs[:, None] ** -0.5, shape).tolist()
            pairs = zip(self.active_indices, rows, strict=True)
            return [EpochResult(index, self.epoch, member_rows) for index, member_rows in pairs]

        def store_best_weights(self, row_indices):
            """Do nothing, since this is a copy on the device."""

        def release_members(self, indices):
            """Write the moments on the host, as `run_plain_loop` does, in place of a download."""
            super().release_members(indices)
            for index in indices:
                self.states[index].moments.fill_(1)

        def evaluate_best_weights(self, indices):
            splits, names = self.specs[0].dataset.splits, self.specs[0].metric_names
            return [{split: [1 / (1 + i)] * len(names) for split in splits} for i in indices]

    Backend.create_session = lambda self, *arguments: StubSession(*arguments)
    devices.resolve_device = lambda config, device_type: torch.device("cpu")
    devices.get_free_bytes = lambda device: FREE_DEVICE_BYTES
    torch.cuda.device = contextlib.nullcontext

    class StubDeviceModule(torch.nn.Module):
        """Stands for a module on the device, whose forward pass is a kernel too."""

        def __init__(self, output_count):
            super().__init__()
            self.output_count = output_count

        def forward(self, x):
            return x[:, : self.output_count]

    stub_device, move_module = torch.device("cpu", 0), torch.nn.Sequential.to

    def move_or_replace(module, *arguments):
        if arguments[0] is stub_device:
            return StubDeviceModule(module[-1].out_features)
        return move_module(module, *arguments)

    with contextlib.suppress(ImportError):  # A baseline may predict on the CPU.
        from adaptnet.inference import gpu_forward

        gpu_forward.find_started_gpu = lambda config: stub_device
        torch.nn.Sequential.to = move_or_replace


def run_cli(arguments: list[str]) -> None:
    from adaptnet.cli.main import main

    gc.disable()  # `main` sets its own thresholds before it imports torch.
    install_stub_gpu()
    gc.enable()
    sys.argv[1:] = arguments
    main()


def run_api(arguments: list[str]) -> None:
    install_stub_gpu()
    import adaptnet

    settings = dict(text.split("=", 1) for text in arguments if "=" in text)
    folder = settings.pop("hydra.sweep.dir", None) or settings.pop("hydra.run.dir")
    sweep = {key: json.loads(f"[{settings.pop(key)}]") for key in ("optimizer.lr", "seed")}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    if "-m" not in arguments:
        overrides, sweep = [*overrides, *(f"{key}={value}" for key, (value,) in sweep.items())], {}
    adaptnet.train(overrides=overrides, sweep=sweep, folder=folder)


def run_plain_loop(arguments: list[str]) -> None:
    """Run the plain script with a free objective. The optimizer only allocates its state."""
    import torch

    peer_directory = Path(__file__).parent / "peers"
    sys.path.insert(0, str(peer_directory))
    import modules

    def allocate_moments(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            if not optimizer.state[parameter]:
                names = "exp_avg", "exp_avg_sq"
                optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in names}

    modules.get_objective = lambda workload: lambda *_: torch.ones((), requires_grad=True)
    torch.optim.AdamW.step = allocate_moments
    torch.randperm = lambda count, device: torch.zeros(
        1, dtype=torch.int64
    )  # Batches have one row.
    sys.argv[1:] = arguments
    runpy.run_path(str(peer_directory / "torch_loop.py"), run_name="__main__")


if __name__ == "__main__":
    sys.path.pop(0)
    {"cli": run_cli, "api": run_api, "loop": run_plain_loop}[sys.argv[1]](sys.argv[2:])
