"""The model families. To add one, add a function of (dataset, task) that returns a `Trained`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import catboost
import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble, linear_model, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from tests.conformance import onnx_graphs
from tests.conformance.datasets import TASKS
from thinwire.factoring.split import split_table


@dataclass(frozen=True)
class Trained:
    bundle: Callable
    """Makes the bundle from a `FeatureTable` of the training rows."""
    predict: Callable
    """The oracle: labels or numbers for a frame of channels."""
    probabilities: Callable | None = None
    tolerance: float = 1e-5


FAMILIES = {}


def family(*tasks):
    def register(train):
        FAMILIES[train.__name__] = train, tasks or TASKS
        return train

    return register


def fitted(model, data, task, view, **options):
    """Fit anything with scikit-learn's interface on what `view` makes of the rows."""
    model.fit(view(data.train), data.train[task])
    chances = getattr(model, "predict_proba", None)
    return Trained(
        lambda table: split_table(table, model),
        lambda rows: model.predict(view(rows)),
        chances and (lambda rows: chances(view(rows))),
        **options,
    )


def either(task, regressor, classifier, **settings):
    return (regressor if task == "regression" else classifier)(**settings)


def one_hot(data, *numeric_steps, **settings):
    return make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), data.texts),
        (make_pipeline(*numeric_steps) if numeric_steps else "passthrough", data.numbers),
        **settings,
    )


def ordinal(data):
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    return make_column_transformer((encoder, data.texts), remainder="passthrough")


def behind(front, model, data, task, **options):
    pipeline = make_pipeline(front, model)
    return fitted(pipeline, data, task, lambda rows: rows[data.channels], **options)


def xgboost_model(task, **settings):
    settings = {"n_estimators": 8, "max_depth": 4, "n_jobs": 1} | settings
    return either(task, xgboost.XGBRegressor, xgboost.XGBClassifier, **settings)


def lightgbm_model(task, **settings):
    settings = {"n_estimators": 8, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5} | settings
    return either(task, lightgbm.LGBMRegressor, lightgbm.LGBMClassifier, **settings)


@family()
def xgboost_categories(data, task):
    return fitted(xgboost_model(task, enable_categorical=True), data, task, data.categorical)


@family("binary")
def xgboost_dart(data, task):
    model = xgboost_model(task, booster="dart", rate_drop=0.3, enable_categorical=True)
    return fitted(model, data, task, data.categorical)


@family("regression")
def xgboost_behind_sparse_one_hot(data, task):
    return behind(one_hot(data, sparse_threshold=1.0), xgboost_model(task), data, task)


@family()
def lightgbm_categories(data, task):
    return fitted(lightgbm_model(task), data, task, data.categorical)


@family("regression")
def lightgbm_zero_as_missing(data, task):
    return fitted(lightgbm_model(task, zero_as_missing=True), data, task, data.categorical)


@family("multiclass")
def lightgbm_behind_scaler(data, task):
    return behind(one_hot(data, RobustScaler()), lightgbm_model(task), data, task)


@family("binary")
def lightgbm_behind_sparse_one_hot(data, task):
    return behind(one_hot(data, sparse_threshold=1.0), lightgbm_model(task), data, task)


@family("regression")
def lightgbm_behind_ordinal_encoder(data, task):
    return behind(ordinal(data), lightgbm_model(task), data, task)


@family()
def decision_tree(data, task):
    model = either(task, tree.DecisionTreeRegressor, tree.DecisionTreeClassifier, random_state=0)
    return behind(ordinal(data), model, data, task)


@family()
def random_forest(data, task):
    kinds = ensemble.RandomForestRegressor, ensemble.RandomForestClassifier
    model = either(task, *kinds, n_estimators=5, max_features=4, random_state=0)
    return fitted(model, data, task, lambda rows: rows[data.numbers])


@family("regression", "multiclass")
def extra_trees_behind_scaler(data, task):
    kinds = ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier
    model = either(task, *kinds, n_estimators=3, max_depth=8, random_state=0)
    return behind(one_hot(data, MinMaxScaler(), sparse_threshold=0), model, data, task)


@family()
def gradient_boosting_behind_imputer(data, task):
    kinds = ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier
    model = either(task, *kinds, n_estimators=8, max_features=8, random_state=0)
    front = one_hot(data, SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    return behind(front, model, data, task)


@family()
def histogram_boosting(data, task):
    kinds = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier
    model = either(task, *kinds, max_iter=6, max_bins=40, categorical_features="from_dtype")
    return fitted(model, data, task, data.categorical)


@family()
def linear(data, task):
    model = either(task, linear_model.LinearRegression, linear_model.LogisticRegression)
    front = one_hot(data, SimpleImputer(add_indicator=True), StandardScaler(), sparse_threshold=0)
    return behind(front, model, data, task, tolerance=1e-4)


@family("regression", "multiclass")
def ridge(data, task):
    model = either(task, linear_model.Ridge, linear_model.RidgeClassifier)
    model = make_pipeline(SimpleImputer(strategy="most_frequent"), MinMaxScaler(), model)
    return fitted(model, data, task, lambda rows: rows[data.numbers], tolerance=1e-4)


@family("regression")
def poisson(data, task):
    front = one_hot(data, SimpleImputer(), StandardScaler())
    return behind(front, linear_model.PoissonRegressor(), data, task, tolerance=1e-4)


def catboost_model(task, **settings):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    kinds = catboost.CatBoostRegressor, catboost.CatBoostClassifier
    return either(
        task, *kinds, **{"iterations": 8, "depth": 4, "border_count": 32} | quiet | settings
    )


@family("multiclass")
def catboost_categories(data, task):
    model = catboost_model(task, cat_features=data.texts)
    modes = {name: data.train[name].mode()[0] for name in data.texts}
    trained = fitted(model, data, task, lambda rows: rows[data.channels].fillna(modes))
    return replace(trained, predict=lambda rows: trained.predict(rows).ravel())


@family("binary")
def calibrated_forest(data, task):
    forest = ensemble.RandomForestClassifier(3, max_depth=4, random_state=0)
    model = CalibratedClassifierCV(
        make_pipeline(ordinal(data), forest), cv=KFold(2, shuffle=True, random_state=0)
    )
    return fitted(model, data, task, lambda rows: rows[data.channels])


@family("multiclass")
def whole_network(data, task):
    front = one_hot(data, SimpleImputer(add_indicator=True), StandardScaler())
    return behind(front, MLPClassifier((8,), max_iter=10, random_state=0), data, task)


@family("regression")
def whole_onnx_from_pytorch(data, task):
    means, spreads = data.train[data.numbers].mean(), data.train[data.numbers].std()
    model = onnx_graphs.perceptron(means.to_numpy(), spreads.to_numpy(), outputs=1)
    return Trained(
        lambda table: split_table(table, model, feature_names=data.numbers),
        lambda rows: onnx_graphs.run(model, rows[data.numbers].fillna(means).to_numpy())[:, 0],
    )


def same(ours, theirs, tolerance):
    """Labels are equal, and numbers are within a tolerance that is relative above one."""
    theirs = np.asarray(theirs)
    if theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(ours, theirs)
