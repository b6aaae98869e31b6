"""Tables whose rows are copies, or belong to patients or countries."""

import numpy as np
import pandas as pd


def create_patients_frame(count=120, visits=10, seed=0, id_name="patient_id", id_format="P{}"):
    """Each patient has a random label, and measurements that identify the patient."""
    rng = np.random.default_rng(seed)
    traits, labels = rng.normal(size=(count, 6)), rng.choice(["ill", "well"], count)
    index = rng.permutation(np.arange(count).repeat(visits))
    frame = pd.DataFrame(traits[index] + rng.normal(0, 0.05, (len(index), 6))).add_prefix("m")
    ids = index if id_format is None else [id_format.format(i) for i in index]
    return frame.assign(**{id_name: ids}, y=labels[index])


def create_oversampled_frame(row_count=1000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 10)).round(3)).add_prefix("x")
    frame["y"] = (np.arange(row_count) % 20 == 0).astype(int)
    frame = pd.concat([frame, *[frame[frame.y == 1]] * 3])
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def create_countries_frame(count=60, years=10, seed=0):
    """Half of the target's variance is a country effect, which no other column predicts."""
    rng = np.random.default_rng(seed)
    names = ["".join(rng.choice(list("ghijklmnopqrstuvwxyz"), 8)) for _ in range(count)]
    traits, effects = rng.normal(size=(count, 3)), rng.normal(0, 4, count)
    index, year = np.arange(count).repeat(years), np.tile(np.arange(years), count)
    frame = pd.DataFrame(traits[index] + rng.normal(0, 0.1, (len(index), 3))).add_prefix("m")
    y = 70 + 4 * frame["m0"] + effects[index] + rng.normal(0, 0.7, len(index))
    return frame.assign(Country=np.array(names)[index], Year=2000 + year, y=y)


def count_shared_groups(dataset, labels):
    """Count the values of `labels` that occur in more than one split."""
    splits = dataset.train, dataset.val, dataset.test
    values = [np.unique(np.asarray(labels)[split.row_indices]) for split in splits]
    return int((np.unique(np.concatenate(values), return_counts=True)[1] > 1).sum())
