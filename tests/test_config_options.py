"""Option metadata: pack compatibility, and the conditions under which an option applies."""

import pytest

from adaptnet.config import Config
from adaptnet.config.keys import is_option_ignored
from adaptnet.config.schema import get_shared_pack_settings


def get_shared(section, **values):
    return get_shared_pack_settings(getattr(Config.from_settings({section: values}), section))


def test_only_options_declared_per_member_may_differ_in_a_pack():
    assert get_shared("optimizer", lr=0.5, schedule="cosine", clip_norm=1) == get_shared(
        "optimizer"
    )
    assert get_shared("optimizer", beta2=0.5) != get_shared("optimizer")
    assert get_shared("trainer", epochs=3, callbacks=["a.b"], batch_size=None) == get_shared(
        "trainer"
    )
    assert get_shared("trainer", metrics=["a.b"]) != get_shared("trainer")
    assert get_shared("model", name="mlp", width=[3, 4], dropout=0.5) == get_shared("model")
    assert get_shared("model", activation="tanh") != get_shared("model")


def test_model_arguments_split_packs_and_optimizer_arguments_do_not():
    models = [{"a": 1, "b": [{"c": 2}]}, {"b": [{"c": 2}], "a": 1}, {"a": 1, "b": [{"c": 3}]}]
    assert len({get_shared("model", _target_="my.Net", **arguments) for arguments in models}) == 2
    assert get_shared("optimizer", _target_="a.B", lr=1) == get_shared(
        "optimizer", _target_="a.B", lr=2
    )
    assert get_shared("optimizer", _target_="a.B") != get_shared("optimizer", _target_="a.C")


@pytest.mark.parametrize(
    ("key", "value", "enabling_settings"),
    [
        ("model.omega", 5, {"activation": "sine"}),
        ("model.residual", True, {"name": "mlp", "depth": 2}),
        ("model.frequency", 5, {"cosines": 4}),
        ("optimizer.nesterov", True, {"name": "sgd", "momentum": 0.9}),
        ("optimizer.step_factor", 0.5, {"schedule": "step"}),
        ("trainer.huber_delta", 2, {"loss": "huber"}),
        ("trainer.monitor_mode", "max", {"monitor": "accuracy"}),
        ("data.sheet", "Cars", {"name": "table", "path": "cars.xlsx"}),
    ],
)
def test_option_is_ignored_unless_its_condition_is_met(key, value, enabling_settings):
    section, name = key.split(".")
    disabled = Config.from_settings({section: {name: value}})
    enabled = Config.from_settings({section: {name: value, **enabling_settings}})
    assert is_option_ignored(disabled, key)
    assert not is_option_ignored(enabled, key)
