import numpy as np
import pandas as pd
import pytest

import adaptnet
from adaptnet.reporting.context import ReportContext


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    age, km, noise = rng.uniform(1, 80, 160), rng.uniform(0, 2e5, 160), rng.normal(size=160)
    price = 20_000 - 170 * age + (age - 40) ** 2 - 0.01 * km + 300 * noise
    columns = {"age": age, "km": km, "price": price, "unused": rng.normal(size=160)}
    columns["fuel"] = rng.choice(["diesel", "gas", "petrol"], 160)
    columns["band"] = pd.cut(price, 3, labels=["_low", "$mid$", "<b>"]).astype(str)
    return pd.DataFrame(columns)


@pytest.fixture
def train_run(table, tmp_path):
    """Return a function that trains 8 epochs on `table`. `a__b=` overrides the key `a.b`."""

    def train_run(features, target="price", **settings):
        table.to_csv(tmp_path / "cars.csv", index=False)
        overrides = {"data.features": features, "data.target": target, "trainer.epochs": 8}
        overrides |= {key.replace("__", "."): value for key, value in settings.items()}
        directory = tmp_path / "run"
        adaptnet.train(tmp_path / "cars.csv", overrides=overrides, folder=directory, verbose=False)
        model = adaptnet.load(directory)
        return ReportContext(model, model.load_dataset())

    return train_run
