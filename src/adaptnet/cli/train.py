"""`adaptnet train`: trains one network, or with -m a sweep."""

__lazy_modules__ = ["adaptnet.cli.summary", "adaptnet.hydra_app.train"]

from adaptnet.backends.cuda_startup import start_cuda_context
from adaptnet.cli.summary import finish_command
from adaptnet.hydra_app.app import open_app
from adaptnet.hydra_app.train import train_multirun, train_single_run


def main(argv: list[str]) -> None:
    with open_app("train", "config", argv) as app:
        if app is None:  # Hydra has printed --help, --cfg or --info.
            return
        if device_name := app.get_fixed_device_name():
            start_cuda_context(device_name)  # It overlaps with the import of torch.
        result = train_multirun(app) if app.is_multirun else train_single_run(app)
    finish_command(result, trust=True)
