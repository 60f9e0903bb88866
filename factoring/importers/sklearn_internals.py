"""The private names of scikit-learn that we use. Check them before raising its cap."""

from collections.abc import Callable
from typing import Any

import numpy as np

PRIVATE_TYPES = (
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._classification.accuracy_score",
    "sklearn.metrics._classification.balanced_accuracy_score",
    "sklearn.metrics._classification.f1_score",
    "sklearn.metrics._classification.fbeta_score",
    "sklearn.metrics._classification.precision_score",
    "sklearn.metrics._classification.recall_score",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._dist_metrics.MinkowskiDistance64",
    "sklearn.metrics._scorer._CurveScorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._split.GroupKFold",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.model_selection._split.TimeSeriesSplit",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
    "sklearn.utils.validation.check_array",
)
"""What saved models hold, by the paths under which skops names them."""


def raw_scores(model: Any) -> Callable[[Any], Any] | None:
    """The method that gives a histogram booster's or linear model's scores before their link."""
    return getattr(model, "_raw_predict", None) or getattr(model, "_linear_predictor", None)


def has_log_link(model: Any) -> bool:
    """Whether a regressor predicts the exponential of its score."""
    loss = getattr(model, "_base_loss", None) or getattr(model, "_loss", None)
    return type(getattr(loss, "link", None)).__name__ == "LogLink"


def is_multilabel(model: Any) -> bool:
    """Whether a ridge classifier was fitted to several labels for each row."""
    labelling: str = getattr(getattr(model, "_label_binarizer", None), "y_type_", "")
    return labelling.startswith("multilabel")


def boosting_base(model: Any) -> Any:
    """The scores from which gradient boosting starts."""
    return model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))


def usual_depth(sizes: Any) -> Any:
    """How deep an isolation tree of so many rows is on average."""
    from sklearn.ensemble._iforest import _average_path_length

    return _average_path_length(sizes)


def histogram_base(model: Any) -> Any:
    """The scores from which histogram boosting starts."""
    return model._baseline_prediction


def histogram_stages(model: Any) -> Any:
    """For each round of histogram boosting, a tree for each output."""
    return model._predictors


def histogram_preprocessor(model: Any) -> Any:
    """What histogram boosting encodes its categorical columns with, if it has any."""
    return model._preprocessor


def positive_label(tuned: Any) -> Any:
    """The class to which a `TunedThresholdClassifierCV` applies its threshold, or None."""
    return tuned._curve_scorer._get_pos_label()


def columns_given_to(step: Any, name: str) -> list[int]:
    """The columns that a `ColumnTransformer` hands to one of its transformers."""
    return list(step._transformer_to_input_indices[name])


def one_hot_widths(step: Any) -> list[int]:
    """How many columns a `OneHotEncoder` makes of each."""
    return list(step._n_features_outs)
