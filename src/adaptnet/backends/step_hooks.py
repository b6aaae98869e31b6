"""The custom code that runs before and after a step's loss: the sampler, and `post_step`."""

import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.config import Config
from adaptnet.data.source import TensorFormat
from adaptnet.errors import UserError
from adaptnet.models.sampler import Sampler


class BatchSource:
    """Draws a job's batches from its sampler, as `BatchLoss` takes them."""

    def __init__(self, config: Config, dataset: EncodedDataset) -> None:
        self._sampler, self._dataset = Sampler(config.data), dataset

    def draw_batch(self, row_count: int) -> tuple[Tensor, Tensor]:
        (x, y), dataset = self._sampler.draw_batch(row_count), self._dataset
        self._validate_format("x", x, dataset.encoder.input_format)
        self._validate_format("y", y, dataset.encoder.target_format)
        x = x.detach().clone()  # The loss may change it, and it may be a view of a constant.
        if dataset.transform:
            x = dataset.transform(x.reshape(row_count, -1).to(dataset.dtype))
        return x, torch.zeros(row_count, 1) if y is None else y.detach().clone()

    def _validate_format(
        self, name: str, tensor: Tensor | None, expected: TensorFormat | None
    ) -> None:
        actual = None if tensor is None else (tensor.shape[1:], tensor.is_floating_point())
        if actual != (expected and (expected.shape, expected.dtype is None)):
            raise UserError(
                f"{self._sampler.format_definition()} must return rows of one shape and dtype for "
                f"every batch_size. Its {name} had rows of {expected and expected.shape}, and now "
                f"has {None if tensor is None else tuple(tensor.shape[1:])}."
            )


class PostStep:
    def __init__(self, config: Config) -> None:
        self._path = str(config.trainer.post_step)
        self._function = custom_code.bind_function("trainer.post_step", self._path, "network", {})

    def __call__(self, network: nn.Module) -> None:
        with (
            custom_code.wrap_custom_code_errors(f"trainer.post_step={self._path}"),
            torch.no_grad(),
        ):
            self._function(network)
