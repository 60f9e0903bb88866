"""The kinds of model that people bring. Each is saved to a file, and must then equal its source."""

import catboost
import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn import cluster, ensemble, linear_model, multiclass, naive_bayes, neighbors, svm, tree
from sklearn import discriminant_analysis as discriminant
from sklearn import preprocessing as steps
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

from tests.conformance.families import catboost_model, same
from tests.conformance.running import outcome, predict
from tests.conformance.small_models import AMOUNT, BY_MODE, GRADE, MODE, X, split_on
from thinwire.cli.reports import describe
from thinwire.operators.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")

NAMED, HIGH = GRADE.map({0: "low", 1: "mid", 2: "high"}), GRADE > 0
GAPS = X.mask(np.random.default_rng(1).random(X.shape) < 0.1)
TEXTS = X.assign(b_mode=MODE, a_mode=MODE[::-1].to_numpy())
PAIRED = (TEXTS["a_mode"] + MODE + (X["a_x"] > 0).astype(str)).map(lambda it: sum(it.encode()) % 3)
NUMBERED = X.assign(a_mode=GRADE + 1, b_mode=MODE.str.len())
FEW = {"n_estimators": 4, "random_state": 0}
MEMBERS = [("a", LogisticRegression()), ("b", naive_bayes.GaussianNB())]
TWO = ["a_mode", "b_mode"]
MODES = {"cat_features": TWO}


def encoded(numeric, last):
    texts = (steps.OneHotEncoder(), TWO)
    return make_pipeline(make_column_transformer(texts, (numeric, list(X))), last)


def calibrated(model, method="sigmoid"):
    return CalibratedClassifierCV(model, method=method, cv=2)


EXACT = {
    "CatBoost with gaps": (catboost_model("regression"), AMOUNT, GAPS),
    "CatBoost Poisson": (
        catboost_model("regression", loss_function="Poisson", nan_mode="Max"),
        AMOUNT,
        GAPS,
    ),
    "CatBoost multiclass": (catboost_model("multiclass"), NAMED),
    "CatBoost lossguide": (catboost_model("binary", grow_policy="Lossguide"), HIGH),
    "CatBoost combining categories": (
        catboost_model("multiclass", iterations=200, **MODES),
        PAIRED,
        TEXTS,
    ),
    "CatBoost one-hot": (catboost_model("regression", one_hot_max_size=9, **MODES), BY_MODE, TEXTS),
    "CatBoost behind a scaler": make_pipeline(steps.StandardScaler(), catboost_model("regression")),
    "linear discriminant": discriminant.LinearDiscriminantAnalysis(),
    "Huber": linear_model.HuberRegressor(),
    "calibrated linear SVM": calibrated(svm.LinearSVC()),
    "isotonic forest": calibrated(ensemble.RandomForestClassifier(**FEW), "isotonic"),
    "isotonic XGBoost": calibrated(xgboost.XGBClassifier(n_jobs=1, **FEW), "isotonic"),
    "calibrated LightGBM": (calibrated(lightgbm.LGBMClassifier(verbose=-1, **FEW)), HIGH),
    "calibrated pipeline": (
        calibrated(encoded(steps.StandardScaler(), LogisticRegression())),
        NAMED,
        TEXTS,
    ),
    "frozen": (FrozenEstimator(LogisticRegression().fit(X, HIGH)), HIGH),
    "frozen, then calibrated": (calibrated(FrozenEstimator(svm.LinearSVC().fit(X, HIGH))), HIGH),
    "fixed threshold": (FixedThresholdClassifier(LogisticRegression(), threshold=0.8), HIGH),
    "threshold that votes tie on": (
        FixedThresholdClassifier(
            ensemble.RandomForestClassifier(10, random_state=0), threshold=0.3, pos_label=False
        ),
        HIGH,
    ),
    "threshold on a margin": (
        FixedThresholdClassifier(svm.LinearSVC(), threshold=0.3, pos_label=False),
        HIGH,
    ),
    "tuned threshold": (TunedThresholdClassifierCV(calibrated(svm.LinearSVC()), cv=2), HIGH),
}
if "temperature" in (CalibratedClassifierCV.__doc__ or ""):
    EXACT["temperature"] = calibrated(LogisticRegression(), "temperature")
WHOLE = {
    "SVC": (svm.SVC(), NAMED),
    "SVC with probabilities": (svm.SVC(probability=True, random_state=0), NAMED),
    "SVC behind an imputer": (
        make_pipeline(SimpleImputer(add_indicator=True), steps.StandardScaler(), svm.SVC()),
        HIGH,
        GAPS,
    ),
    "SVR over text": (encoded(steps.StandardScaler(), svm.SVR()), BY_MODE, TEXTS),
    "calibrated SVC": calibrated(svm.SVC()),
    "neighbours that vote": neighbors.KNeighborsClassifier(),
    "neighbours' mean": neighbors.KNeighborsRegressor(p=1),
    "neighbours by distance": neighbors.KNeighborsRegressor(weights="distance"),
    "naive Bayes": naive_bayes.GaussianNB(),
    "naive Bayes with a threshold": (
        FixedThresholdClassifier(naive_bayes.GaussianNB(), threshold=0.8),
        HIGH,
    ),
    "quadratic discriminant": discriminant.QuadraticDiscriminantAnalysis(),
    "AdaBoost classifier": ensemble.AdaBoostClassifier(**FEW),
    "AdaBoost regressor": ensemble.AdaBoostRegressor(**FEW),
    "bagging": ensemble.BaggingClassifier(**FEW),
    "soft voting": ensemble.VotingClassifier(MEMBERS, voting="soft"),
    "voting regressor": ensemble.VotingRegressor(
        [("a", Ridge()), ("b", tree.DecisionTreeRegressor(random_state=0))]
    ),
    "stacking": ensemble.StackingClassifier(MEMBERS, cv=2),
    "MLP classifier": (MLPClassifier((5,), max_iter=9, random_state=0), HIGH),
    "MLP regressor": MLPRegressor(hidden_layer_sizes=(5,), max_iter=9, random_state=0),
    "Gaussian process": GaussianProcessRegressor(alpha=0.1),
    "PCA and a forest": make_pipeline(PCA(2), ensemble.RandomForestClassifier(**FEW)),
    "PCA beside text": (encoded(PCA(2), LogisticRegression()), GRADE, TEXTS),
    "PCA beside text with gaps": (
        make_pipeline(
            make_column_transformer(
                (
                    make_pipeline(SimpleImputer(strategy="most_frequent"), steps.OneHotEncoder()),
                    TWO,
                ),
                (PCA(2), list(X)),
            ),
            Ridge(),
        ),
        BY_MODE,
        TEXTS.assign(b_mode=MODE.where(MODE.index % 7 > 0)),
    ),
    "PCA beside numbers as categories": (encoded(PCA(2), Ridge()), AMOUNT, NUMBERED),
    "polynomial": make_pipeline(steps.PolynomialFeatures(), Ridge()),
    "power transform": make_pipeline(steps.PowerTransformer(), Ridge()),
    "quantiles": make_pipeline(steps.QuantileTransformer(), Ridge()),
    "clipping scaler": make_pipeline(steps.MinMaxScaler(clip=True), Ridge()),
    "one against the rest": multiclass.OneVsRestClassifier(LogisticRegression()),
    "one against one": multiclass.OneVsOneClassifier(svm.LinearSVC()),
    "partial least squares": PLSRegression(),
    "RANSAC": linear_model.RANSACRegressor(random_state=0),
    "k-means": cluster.KMeans(3, random_state=0),
}


def saved(model, path):
    if isinstance(model, catboost.CatBoost):
        model.save_model(str(path), format="json" if model.tree_count_ > 8 else "cbm")
    elif "CatBoost" in repr(model):
        return model
    else:
        skops.io.dump(model, path)
    return path


def magnified_bit(model):
    """How far the steepest calibration moves for the last bit of XGBoost's float32."""
    curves = [it for fold in model.calibrated_classifiers_ for it in fold.calibrators]
    steepest = max((np.diff(it.y_thresholds_) / np.diff(it.X_thresholds_)).max() for it in curves)
    return steepest * 2.0**-24


@pytest.mark.parametrize("name", EXACT | WHOLE)
def test_a_saved_model_predicts_new_rows_as_its_source_does(name, tmp_path):
    kind = (EXACT | WHOLE)[name]
    model, *given = kind if isinstance(kind, tuple) else [kind]
    target, rows = [*given, *[GRADE if is_classifier(model) else AMOUNT, X][len(given) :]]
    bundle = split_on(saved(model.fit(rows, target), tmp_path / "model"), rows)
    assert ("whole" in bundle.cloud.report) == (name in WHOLE)

    new = rows.assign(a_x=rows["a_x"][::-1].to_numpy(), b_y=rows["b_y"] + (rows.index % 9 == 0) / 3)
    same(predict(bundle, new), np.ravel(model.predict(new)), 1e-5)
    chances = outcome(bundle, new).probabilities
    assert (chances is not None) == hasattr(model, "predict_proba")
    if chances is not None:
        tolerance = magnified_bit(model) if name == "isotonic XGBoost" else 1e-5
        same(chances.T, model.predict_proba(new), tolerance)


def test_the_summary_says_how_far_a_steep_calibration_moves_a_probability():
    model = calibrated(FrozenEstimator(LogisticRegression().fit(X, HIGH)), "isotonic").fit(X, HIGH)
    bundle = split_on(model)
    assert "Rounding moves" not in describe(bundle.cloud.report)
    (curve,) = model.calibrated_classifiers_[0].calibrators
    margins = model.calibrated_classifiers_[0].estimator.decision_function(X)
    curve.fit(margins[0] + np.array([-1e-7, 1e-7]), [0, 1])
    bundle = split_on(model)
    moved = abs(outcome(bundle, X).probabilities.T - model.predict_proba(X)).max()
    assert f"moves a probability by up to {moved:.2g}." in describe(bundle.cloud.report)


@pytest.mark.parametrize("filler", ["nan", "missing"])
@pytest.mark.parametrize("one_hot_max_size", [2, 9])
def test_a_gap_in_a_text_is_to_catboost_what_filled_it_in_training(filler, one_hot_max_size):
    rows = TEXTS.assign(b_mode=MODE.where(MODE != "heat"))
    model = catboost_model("regression", one_hot_max_size=one_hot_max_size, **MODES)
    model.fit(rows.fillna(filler), BY_MODE)
    same(predict(split_on(model, rows), rows), model.predict(rows.fillna(filler)), 1e-5)


@pytest.mark.parametrize(
    ("model", "rows", "reason"),
    [
        (ensemble.BaggingRegressor(**FEW), GAPS, "missing value.* SimpleImputer"),
        (neighbors.KNeighborsRegressor(), X.round(), "neighbours that tie"),
    ],
    ids=["gaps", "ties"],
)
def test_what_skl2onnx_gets_wrong_is_refused(model, rows, reason):
    with pytest.raises(UserError, match=reason):
        split_on(model.fit(rows, AMOUNT), rows)
