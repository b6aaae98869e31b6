"""A sample table of used cars, and helpers that read tables and train on them."""

import numpy as np
import pandas as pd

from adaptnet.config import Config, DataConfig, parse_section
from adaptnet.data import create_memory_source, prepare_dataset, read_source


def create_cars_frame(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Make": rng.choice(["Citroën", "Opel Astra", "Škoda"], rows),
            "Sold": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), "D"),
            "KM": rng.integers(500, 200_000, rows),
            "Größe": rng.uniform(1, 3, rows).round(2),
            "Balance": rng.normal(0, 3000, rows).round(2),
            "Diesel": rng.random(rows) > 0.5,
        }
    )
    price = 25_000 - 0.1 * frame["KM"] + 2000 * frame["Diesel"] + rng.normal(0, 300, rows)
    return frame.assign(Price=price.round().astype(int))


def create_table_config(path, target="Price", **settings):
    return parse_section(
        DataConfig, {"name": "table", "path": str(path), "target": target, **settings}
    )


def read_table(path, target="Price", **settings):
    return read_source(create_table_config(path, target, **settings))


def write_columns(directory, **columns):
    """Write `columns` to a CSV file, adding a target y if they have none."""
    frame = pd.DataFrame(columns)
    frame = frame if "y" in frame else frame.assign(y=np.arange(len(frame)) / 7)
    frame.to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


def prepare_file_dataset(path, target="y", **settings):
    config = create_table_config(path, target, **settings)
    return prepare_dataset(read_source(config), config, "float64")


def prepare_frame_dataset(frame, target="Price", **settings):
    config = parse_section(DataConfig, {"name": "memory", "target": target, **settings})
    return prepare_dataset(create_memory_source(frame, None, config), config, "float64")


def train_on_frame(frame, target="Price", **sections):
    from adaptnet.sweeps.job_training import train_in_memory

    data = {"name": "memory", "target": target, **sections.pop("data", {})}
    config = parse_section(Config, {"data": data, "trainer": {"epochs": 5}, **sections})
    source = create_memory_source(frame, None, config.data)
    return train_in_memory(config, prepare_dataset(source, config.data, config.precision))
