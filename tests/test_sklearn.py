import numpy as np
import pytest
import sklearn
from entity_samples import create_countries_frame, create_patients_frame
from sklearn.datasets import load_iris, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import (
    check_estimator,
    check_sample_weight_equivalence_on_dense_data,
)
from table_samples import create_cars_frame

from adaptnet import DataWarning, UserError
from adaptnet.sklearn import AdaptNetClassifier, AdaptNetRegressor


@pytest.mark.parametrize("estimator_class", [AdaptNetRegressor, AdaptNetClassifier])
def test_estimator_passes_sklearn_checks(estimator_class):
    expected_failures = {
        "check_sample_weight_equivalence_on_dense_data": "rows are split at random"
    }
    results = check_estimator(
        estimator_class(epochs=30, lr=0.01), expected_failed_checks=expected_failures, on_skip=None
    )
    assert sum(result["status"] == "passed" for result in results) > 45


@pytest.mark.parametrize("estimator_class", [AdaptNetRegressor, AdaptNetClassifier])
def test_weights_equal_repeated_rows_in_full_batch(estimator_class):
    estimator = estimator_class(batch_size=None, val_fraction=0, dtype="float64")
    check_sample_weight_equivalence_on_dense_data(estimator_class.__name__, estimator)


def test_regressor_accepts_tweedie_power():
    x, y = make_friedman1(60, 5, random_state=0)
    fitted = AdaptNetRegressor(epochs=2, loss="tweedie", tweedie_power=2).fit(x, y + 5)
    assert fitted.model_.config.trainer.tweedie_power == 2 and fitted.predict(x).min() > 0


def test_grid_search_over_pipeline():
    pipeline = make_pipeline(MinMaxScaler(), AdaptNetRegressor(epochs=60))
    grid = {"adaptnetregressor__lr": np.array([1e-7, 1e-2]), "adaptnetregressor__width": [(32, 16)]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(*make_friedman1(600, 5, random_state=0))
    assert search.best_params_["adaptnetregressor__lr"] == 1e-2 and search.best_score_ > 0.85


def test_classifier_returns_original_labels():
    x, y = load_iris(return_X_y=True)
    names = np.array(["setosa", "versicolor", "virginica"])[y]
    assert (AdaptNetClassifier(epochs=60).fit(x, names).predict(x) == names).mean() > 0.9


def test_dataframe_with_text_and_dates_needs_no_preprocessing():
    train, test = create_cars_frame(400), create_cars_frame(seed=1)
    y_train, y_test = train.pop("Price"), test.pop("Price")
    assert AdaptNetRegressor(epochs=40).fit(train, y_train).score(test, y_test) > 0.95


def test_counter_is_kept_and_row_id_is_dropped_with_warning():
    frame = create_cars_frame(300)[["Make"]].assign(car_id=range(300))
    frame.insert(0, "day", range(1, 301))
    with pytest.warns(DataWarning, match=r"a row id\): car_id$"):
        fitted = AdaptNetRegressor(epochs=30).fit(frame, frame["day"] / 2)
    assert fitted.score(frame, frame["day"] / 2) > 0.99


def test_warnings_name_dataframe_columns():
    frame = create_cars_frame()[["KM", "Balance"]]
    fitted = AdaptNetRegressor(epochs=1).fit(frame, create_cars_frame()["Price"])
    with pytest.warns(DataWarning, match=r"training range.*\(KM: 60"):
        fitted.predict(frame.assign(KM=1e9))


@pytest.mark.parametrize(
    "parameters",
    [{"momentum": 0.9}, {"depth": 0, "activation": "tanh"}, {"val_fraction": 0, "patience": 3}],
)
def test_unused_parameter_is_rejected(parameters):
    x, y = make_friedman1(30, 5, random_state=0)
    *used_names, name = parameters
    AdaptNetRegressor(epochs=1, **{key: parameters[key] for key in used_names}).fit(x, y)
    with pytest.raises(UserError, match=f"{name} would have no effect"):
        AdaptNetRegressor(epochs=1, **parameters).fit(x, y)


def test_masked_cells_are_missing():
    x = np.ma.masked_equal([[1.0], [2.0], [-9.0], [4.0]] * 5, -9)
    fitted = AdaptNetRegressor(epochs=1).fit(x, np.arange(20))
    assert fitted.model_.encoder.inputs[0].low == 1
    np.testing.assert_array_equal(fitted.predict(x), fitted.predict(x.filled(np.nan)))


def test_unknown_class_weight_label_is_rejected():
    x, labels = np.arange(40.0)[:, None], ["no", "yes"] * 20
    with pytest.raises(ValueError, match="not in class_weight"):
        AdaptNetClassifier(epochs=1, class_weight={"Yes": 5}).fit(x, labels)
    fitted = AdaptNetClassifier(epochs=1, class_weight={"yes": 5}).fit(x, labels)
    assert fitted.model_.config.trainer.class_weight == (1, 5)


def test_series_input_and_scalar_weight_follow_sklearn():
    frame, estimator = create_cars_frame(), AdaptNetRegressor(epochs=2)
    with pytest.raises(ValueError, match="2-dimensional container"):
        estimator.fit(frame["KM"], frame["Price"])
    x, y = frame[["KM"]], frame["Price"]
    expected = estimator.fit(x, y, sample_weight=np.full(len(x), 2.0)).predict(x)
    np.testing.assert_array_equal(estimator.fit(x, y, sample_weight=2).predict(x), expected)


def test_validation_rows_select_the_epoch():
    x, y = load_iris(return_X_y=True)
    labels = np.array(["c", "a", "b"])[y]
    estimator = AdaptNetClassifier(epochs=20, val_fraction=0, patience=50)
    estimator.fit(x[::2], labels[::2], X_val=x[1::2], y_val=labels[1::2])
    expected = log_loss(labels[1::2], estimator.predict_proba(x[1::2]))
    assert estimator.model_.metrics["val"]["log_loss"] == pytest.approx(expected, rel=1e-4)
    assert expected == pytest.approx(estimator.model_.history()["loss/val"].min(), rel=1e-4)
    np.testing.assert_allclose(estimator.model_.encoder.center, x[::2].mean(axis=0))


def test_pipeline_routes_validation_frames():
    frame = create_cars_frame(80)
    x, y = frame.drop(columns="Price"), frame["Price"]
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = AdaptNetRegressor(epochs=3).set_fit_request(X_val=True, y_val=True)
        make_pipeline(estimator).fit(x[:60], y[:60], X_val=x[60:], y_val=y[60:])
    expected = root_mean_squared_error(y[60:], estimator.predict(x[60:]))
    assert estimator.model_.metrics["val"]["rmse"] == pytest.approx(expected, rel=1e-4)


def test_entities_are_not_validated_on_their_own_rows():
    frame = create_patients_frame(id_format=None)
    x, y, ids = frame.filter(like="m"), frame["y"], frame["patient_id"]

    def get_val_log_loss(estimator, X, **arguments):
        return estimator.fit(X, y, **arguments).model_.metrics["val"]["log_loss"]

    estimator = AdaptNetClassifier(width=32, epochs=30, lr=0.01)
    assert get_val_log_loss(estimator, x) < 0.2
    assert get_val_log_loss(estimator, x.to_numpy(), groups=ids.map("P{}".format)) > 0.5
    with pytest.warns(DataWarning, match="same 'patient_id'"):
        assert get_val_log_loss(estimator, x.assign(patient_id=ids)) > 0.5
    assert get_val_log_loss(estimator.set_params(split="random"), x.assign(patient_id=ids)) < 0.2
    assert get_val_log_loss(AdaptNetClassifier(tune=0.5), x, groups=ids) > 0.5


def test_fit_warns_of_known_entities_and_of_a_determining_column():
    frame = create_countries_frame()
    x, y, estimator = frame.drop(columns="y"), frame["y"], AdaptNetRegressor(epochs=1)
    with pytest.warns(DataWarning, match="known values of 'Country'"):
        estimator.fit(x, y)
    with pytest.warns(DataWarning, match="'total' alone determines"):
        estimator.fit(x.filter(like="m").assign(total=2 * y), y)
    estimator.fit(x, y, groups=x["Country"])
    assert "Country" not in [item.name for item in estimator.model_.encoder.inputs]


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"X_val": np.ones((3, 5))}, "must be passed together"),
        ({}, {"X_val": np.ones((3, 4)), "y_val": np.ones(3)}, "has 4 features"),
        ({}, {"X_val": np.ones((3, 5)), "y_val": np.ones(2)}, "has 3 rows"),
        ({"tune": True}, {"X_val": np.ones((3, 5)), "y_val": np.ones(3)}, "conflicts with tune"),
        ({"split": "random"}, {"groups": np.arange(30)}, "would have no effect"),
        ({}, {"groups": np.arange(29)}, r"shape \(30,\)"),
        ({}, {"groups": [None, *range(29)]}, "missing in 1 rows"),
        ({}, {"groups": np.zeros(30)}, "needs 2 groups"),
    ],
)
def test_invalid_fit_arguments_are_rejected(parameters, arguments, message):
    with pytest.raises((UserError, ValueError), match=message):
        AdaptNetRegressor(**parameters).fit(*make_friedman1(30, 5, random_state=0), **arguments)
