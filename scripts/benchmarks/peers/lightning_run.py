"""A workload's first job in Lightning, with no DataLoader, progress bar or per-step logging."""

import sys
import time

import lightning
import torch
from modules import create_network, create_optimizer, get_objective
from workload import choose_thread_count, load_workload, print_result

workload, *arrays = load_workload(sys.argv[1])
x, y = (torch.from_numpy(array[: workload.train_row_count]).to(workload.device) for array in arrays)
torch.set_num_threads(choose_thread_count(workload))
objective = get_objective(workload)


class ShuffledBatches:
    def __iter__(self):
        return (
            (x[rows], y[rows])
            for rows in torch.randperm(workload.train_row_count).split(workload.batch_size)
        )

    def __len__(self):
        return workload.steps_per_epoch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = create_network(workload, workload.shapes[0])
        self.epoch_end_times = []

    def training_step(self, batch):
        return objective(self.network, *batch)

    def on_train_epoch_end(self):
        self.epoch_end_times.append(time.perf_counter())

    def configure_optimizers(self):
        return create_optimizer(
            workload, [{"params": self.parameters(), "lr": workload.learning_rates[0]}]
        )


module = Module()
lightning.Trainer(
    accelerator=workload.device,
    devices=1,
    precision="bf16-mixed" if workload.dtype == "bfloat16" else "32-true",
    max_epochs=workload.epoch_count,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(module, ShuffledBatches())
final = objective(module.network.to(workload.device).eval(), x, y).item()
print_result([final], module.epoch_end_times[-1] - module.epoch_end_times[0])
