"""A plain PyTorch loop as a Hydra app, with validation, TensorBoard and a checkpoint."""

import time

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from modules import create_autocast, create_network, create_optimizer, get_objective
from omegaconf import DictConfig
from torch.utils.tensorboard import SummaryWriter
from workload import choose_thread_count, load_workload, print_result


@hydra.main(None, version_base="1.3")
def main(config: DictConfig) -> None:
    workload, *arrays = load_workload(config.directory)
    x, y = (torch.from_numpy(array).to(workload.device) for array in arrays)
    torch.set_num_threads(min(torch.get_num_threads(), choose_thread_count(workload)))
    torch.manual_seed(config.seed)
    network = create_network(workload, workload.shapes[config.shape]).to(workload.device)
    groups = [{"params": network.parameters(), "lr": config.lr}]
    optimizer, objective = create_optimizer(workload, groups), get_objective(workload)
    if workload.dtype == "bfloat16":
        objective = create_autocast(workload)(objective)
    output_directory = HydraConfig.get().runtime.output_dir
    train_rows = slice(workload.train_row_count)
    validation_rows = slice(workload.train_row_count, None)
    with SummaryWriter(output_directory) as writer:
        for epoch in range(workload.epoch_count):
            network.train()
            for rows in torch.randperm(workload.train_row_count, device=workload.device).split(
                workload.batch_size
            ):
                loss = objective(network, x[rows], y[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            network.eval()
            with torch.no_grad():
                writer.add_scalar("loss/train", loss.item(), epoch)
                validation_loss = objective(network, x[validation_rows], y[validation_rows])
                writer.add_scalar("loss/val", validation_loss, epoch)
            if epoch == 0:
                start_time = time.perf_counter()
    seconds = time.perf_counter() - start_time
    torch.save([network.state_dict(), optimizer.state_dict()], f"{output_directory}/last.pt")
    print_result([objective(network, x[train_rows], y[train_rows]).item()], seconds)


if __name__ == "__main__":
    main()
