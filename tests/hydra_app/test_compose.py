"""Cached composition against Hydra's, and the expansion of swept overrides."""

from unittest.mock import Mock

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from adaptnet.errors import UserError
from adaptnet.hydra_app import grid
from adaptnet.hydra_app.overrides import parse_key_value, to_override
from adaptnet.hydra_app.standalone import create_composer
from adaptnet.hydra_app.user_settings import BUILT_IN_CONFIG_DIRECTORY
from adaptnet.storage.job import to_yaml


@pytest.mark.parametrize(
    "arguments",
    [
        ["seed=0,1", "optimizer.lr=1e-3,1", "trainer.patience=null,3"],
        ["optimizer.lr=0.5", "model=linear,mlp", "optimizer=sgd,adam"],
        ["model=mlp", "model.width=[3,4],5", "seed=${model.depth}", "model.depth=1,2"],
        ["+size=4,8", "model.width=${size}", "~model.dropout", "seed=1"],
        ["model.dropout=0.1,0.2", "~model.dropout"],
        ["model.width=3,4", "model={width:9}"],
        ["++optimizer.lr=0.2", "optimizer.lr=0.3,0.4", "+note='1e3'"],
        ["data=table", "data.target='1e3','true',2015,'a b'", "data.path='é (1).csv'"],
        ["data=custom", "+data.arguments.weights={1:0.5}", "seed=0,1"],
        ["experiment=mnist1d,fashion_mnist", "trainer.epochs=1,2"],
    ],
)
def test_cached_composition_matches_hydra(arguments):
    composer = create_composer(arguments)
    with initialize_config_dir(str(BUILT_IN_CONFIG_DIRECTORY), version_base="1.3"):
        for job_index, overrides in enumerate(grid.expand_overrides(arguments)):
            expected = OmegaConf.to_container(compose("config", overrides), resolve=True)
            settings, _ = composer.compose_settings(overrides, job_index)
            assert repr(settings) == repr(expected)
            assert OmegaConf.to_container(OmegaConf.create(to_yaml(settings))) == expected


def test_hydra_composes_once_per_group_choice(monkeypatch):
    arguments = ["model=linear,mlp", "seed=range(50)", "optimizer.lr=0.1,0.2"]
    composer = create_composer(arguments)
    load_config = Mock(wraps=composer.loader.load_sweep_config)
    monkeypatch.setattr(composer.loader, "load_sweep_config", load_config)
    assert len(composer.compose_jobs(grid.expand_overrides(arguments), 0)) == 200
    assert load_config.call_count == 2


def test_job_number_interpolation_resolves_per_job():
    arguments = ["seed=${hydra:job.num}", "model.width=3,4,5"]
    jobs = create_composer(arguments).compose_jobs(grid.expand_overrides(arguments), 10)
    assert [(job.config.seed, job.run_directory.name) for job in jobs] == [
        (n, str(n)) for n in (10, 11, 12)
    ]


@pytest.mark.parametrize("value", ["it's", "a,b (1)", "null", "2015", "C:\\x\\", ["é", 1.5], None])
def test_override_round_trips(value):
    assert parse_key_value(to_override("data.path", value)) == ("data.path", value)


def test_zipped_keys_vary_together():
    jobs = grid.expand_overrides(["a=1,2", "seed=0,1", "b=3,4"], zipped_keys=["a", "b"])
    assert [" ".join(job) for job in jobs] == [
        "a=1 seed=0 b=3",
        "a=1 seed=1 b=3",
        "a=2 seed=0 b=4",
        "a=2 seed=1 b=4",
    ]
    with pytest.raises(UserError, match="a has 2, b has 3"):
        grid.expand_overrides(["a=1,2", "b=3,4,5"], zipped_keys=["a", "b"])


def test_sampling_is_seeded_bounded_and_repeated_per_seed():
    arguments = ["lr=tag(log,interval(1e-5,1e-1))", "w=int(interval(2,4))", "f=a,b", "seed=0,1"]
    jobs = grid.expand_overrides(arguments, sample_count=200, seed=1)
    assert jobs == grid.expand_overrides(arguments, sample_count=200, seed=1)
    assert jobs != grid.expand_overrides(arguments, sample_count=200, seed=2)
    assert [job[:3] for job in jobs[::2]] == [job[:3] for job in jobs[1::2]]
    rates, widths, _, _ = zip(*([parse_key_value(o)[1] for o in job] for job in jobs), strict=True)
    assert len(jobs) == 400
    assert set(widths) == {2, 3, 4}
    assert 1e-5 <= min(rates) < max(rates) <= 0.1
    assert 0.4 < sum(rate < 1e-3 for rate in rates) / 400 < 0.6
