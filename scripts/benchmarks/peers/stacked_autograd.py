"""Models stacked with `baddbmm` under autograd and fused AdamW. It writes nothing."""

import time

import torch
from modules import ACTIVATIONS, compute_loss, create_autocast, create_optimizer
from workload import get_available_cores, run_stacked_peer


def train(workload, x, y, shape, jobs):
    torch.set_num_threads(len(get_available_cores()))
    x, y = torch.from_numpy(x).to(workload.device), torch.from_numpy(y).to(workload.device)
    learning_rates = torch.tensor([lr for lr, _ in jobs], device=workload.device)[:, None, None]
    activation, job_count = ACTIVATIONS[workload.activation](), len(jobs)

    def sample_uniform(rows, columns, fan_in):
        values = (
            torch.rand(job_count, rows, columns, device=workload.device) * 2 - 1
        ) / fan_in**0.5
        return values.requires_grad_()

    layers = [
        (sample_uniform(fan_out, fan_in, fan_in), sample_uniform(fan_out, 1, fan_in))
        for fan_in, fan_out in workload.get_layer_sizes(shape)
    ]
    parameters = [tensor for layer in layers for tensor in layer]
    # Fused AdamW takes one lr per call, so jobs with equal lr form a parameter group of slices.
    lengths = learning_rates.unique_consecutive(return_counts=True)[1].tolist()
    slices = [tensor.detach().split(lengths) for tensor in parameters]
    groups = zip(
        zip(*slices, strict=True), learning_rates.unique_consecutive().tolist(), strict=True
    )
    optimizer = create_optimizer(
        workload, [{"params": list(group), "lr": lr} for group, lr in groups]
    )

    @create_autocast(workload)
    def compute_losses(rows, training):
        h = x[rows].mT  # (models, features, batch)
        for weight, bias in layers[:-1]:
            h = activation(torch.baddbmm(bias, weight, h))
            h = (
                torch.nn.functional.dropout(h, workload.dropout, training)
                if workload.dropout
                else h
            )
        out = torch.baddbmm(layers[-1][1], layers[-1][0], h)
        return compute_loss(out, y[rows].mT if y.ndim > 1 else y[rows], "none").flatten(1).mean(1)

    for epoch in range(workload.epoch_count):
        order = torch.stack(
            [torch.randperm(workload.train_row_count, device=workload.device) for _ in jobs]
        )
        for rows in order.split(workload.batch_size, dim=1):
            grads = torch.autograd.grad((losses := compute_losses(rows, True)).sum(), parameters)
            for parts, grad in zip(slices, grads, strict=True):
                for part, grad_slice in zip(parts, grad.split(lengths), strict=True):
                    part.grad = grad_slice
            optimizer.step()
        losses.tolist()  # Synchronizes with a GPU.
        if epoch == 0:
            start_time = time.perf_counter()
    seconds = time.perf_counter() - start_time
    with torch.no_grad():
        return compute_losses(order[:, :2048], False).tolist(), seconds


if __name__ == "__main__":
    run_stacked_peer(train)
