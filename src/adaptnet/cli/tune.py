"""`adaptnet tune`: searches for the most accurate ensemble."""

__lazy_modules__ = ["adaptnet.cli.summary", "adaptnet.hydra_app.tune"]

from adaptnet.cli.summary import finish_command
from adaptnet.hydra_app.app import open_app
from adaptnet.hydra_app.tune import run_tune_app


def main(argv: list[str]) -> None:
    with open_app("tune", "tune", argv) as app:
        result = run_tune_app(app) if app else None
    if result:
        finish_command(result, trust=True)
