"""Times a few steps of training on this machine."""

import copy
import math
import statistics
import sys
import time
from dataclasses import replace
from itertools import pairwise

from adaptnet.backends.encoded_dataset import EncodedDataset, EncodedSplit
from adaptnet.backends.placement import PlacementGroup, assign_placements
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.resource_estimates import ResourceEstimate, estimate_step_flops
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.config import Config
from adaptnet.training.loop import train_members
from adaptnet.training.member import Member

_MEMBER_COUNTS = {"cpu": 1, "cuda": 16}
_STEPS_PER_EPOCH, _EPOCH_COUNT = 16, 4


def measure_flops_per_second(config: Config, dataset: EncodedDataset) -> float:
    """Time one core or one GPU on a few batches of the rows."""
    spec = TrainingSpec(config, dataset)
    group, estimate = PlacementGroup(spec), ResourceEstimate.from_spec(spec)
    if config.trainer.is_gpu_requested:
        group.estimates.append(estimate)
        assign_placements([group])
    sample, split = copy.copy(spec.dataset), spec.dataset.splits["train"]
    rows = slice(_STEPS_PER_EPOCH * spec.batch_size)
    x, y = split.encoded_inputs[rows], split.y[rows]
    sample.splits = {"train": EncodedSplit(x, y, None, split.transform)}
    # With a checkpoint due after every epoch, each backend returns them one by one.
    trainer = replace(config.trainer, epochs=_EPOCH_COUNT, checkpoint_seconds=0, callbacks=())
    trainer = replace(trainer, steps=None, eval_every=1, eval_spacing="linear", track=())
    config = replace(config, trainer=trainer, data=replace(config.data, folds=None, fold=None))
    placement, context = group.placement, ExecutionContext(group.device)
    member_count = _MEMBER_COUNTS[placement.device_type]
    members = [Member(config, sample, placement.backend.name) for _ in range(member_count)]
    # As in a sweep with a job for every core.
    with placement.allocate_threads(context, estimate, 1, sweep_size=sys.maxsize):
        end_times = [time.perf_counter() for updated in train_members(members, context) if updated]
    # The first epoch includes the backend's set-up, and the last the final scoring.
    seconds = statistics.median([end - start for start, end in pairwise(end_times)] or [math.inf])
    step_count = member_count * members[0].spec.steps_per_epoch
    return step_count * estimate_step_flops(members[0].spec) / min(seconds, 1.0)
