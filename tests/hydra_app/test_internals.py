"""The private Hydra APIs that adaptnet depends on."""

from hydra.types import RunMode

from adaptnet.hydra_app import internals


def test_parser_accepts_flags_between_overrides():
    parsed = internals.create_argument_parser().parse_intermixed_args(["a=1", "-m", "b=2,3"])
    assert (parsed.overrides, parsed.multirun) == (["a=1", "b=2,3"], True)


def test_loader_can_be_recreated_from_a_composed_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42\n")
    config = internals.create_config_loader(tmp_path).load_configuration("mine", [], RunMode.RUN)
    loader = internals.recreate_config_loader(config.hydra)
    assert config.answer == loader.load_configuration("mine", [], RunMode.RUN).answer == 42


def test_composition_does_not_mutate_a_registered_config(tmp_path):
    internals.register_config("adaptnet_test", {"answer": 42})
    loader = internals.create_config_loader(tmp_path)
    assert loader.load_configuration("adaptnet_test", ["answer=1"], RunMode.RUN).answer == 1
    assert loader.load_configuration("adaptnet_test", [], RunMode.RUN).answer == 42
