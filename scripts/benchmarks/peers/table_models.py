"""Fit RealMLP-TD or CatBoost on a table, and print the test error and the scoring time."""

import sys
import time

import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

name, directory, target, metric = sys.argv[1:]
train, test = (
    pd.read_csv(f"{directory}/{split}.csv", na_values="?") for split in ("train", "test")
)
y, y_test = train.pop(target).to_numpy(), test.pop(target).to_numpy()
medians = train.median(numeric_only=True)
categories = [column for column in train if column not in medians]
fill_values = {**medians, **dict.fromkeys(categories, "missing")}
train, test = (
    x.fillna(fill_values).astype(dict.fromkeys(categories, object)) for x in (train, test)
)

if name == "catboost":
    import catboost

    model_class = catboost.CatBoostRegressor if metric == "rmse" else catboost.CatBoostClassifier
    model = model_class(verbose=0, cat_features=categories).fit(train, y)
else:
    import pytabkit

    if metric == "rmse":
        model = pytabkit.RealMLP_TD_Regressor(random_state=0)
    else:  # Its defaults optimize accuracy, but the metric here is log loss.
        model = pytabkit.RealMLP_TD_Classifier(
            random_state=0, val_metric_name="cross_entropy", use_ls=False
        )
    model.fit(train, y, cat_col_names=categories)

start_time = time.perf_counter()
if metric == "rmse":
    error = root_mean_squared_error(y_test, model.predict(test))
else:
    error = log_loss(y_test, model.predict_proba(test), labels=model.classes_)
print(error, time.perf_counter() - start_time)
