"""Opens a saved model. Nothing in the file is run unless the caller allows pickle."""

import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from thinwire.factoring.importers.estimator import complaint
from thinwire.factoring.importers.sklearn_internals import PRIVATE_TYPES
from thinwire.factoring.importers.xgboost_versions import checking_boosters, require_readable
from thinwire.operators.errors import UserError

MAX_BYTES = 4 << 30

_PICKLE_STARTS = (b"\x80", b"\x78", b"\x1f\x8b", b"BZ", b"\xfd7zXZ", b"\x5d\x00", b"\x04\x22M\x18")
"""Pickle itself, and what joblib can compress it with."""

_ONNX_START = b"\x08"
"""The tag of the first field of every ONNX model."""
_NETWORK_MEMBER = re.compile(rb"(/data\.pkl|model\.weights\.h5)")

_KERNELS = ("ConstantKernel", "DotProduct", "Matern", "Product", "RBF", "Sum", "WhiteKernel")
_SKOPS_TRUSTED = frozenset(
    {
        "builtins.bytearray",
        "collections.OrderedDict",
        "collections.defaultdict",
        "functools.partial",
        "lightgbm.basic.Booster",
        "lightgbm.sklearn.LGBMClassifier",
        "lightgbm.sklearn.LGBMRanker",
        "lightgbm.sklearn.LGBMRegressor",
        "numpy.dtype",
        *PRIVATE_TYPES,
        *(f"sklearn.gaussian_process.kernels.{name}" for name in _KERNELS),
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRFClassifier",
        "xgboost.sklearn.XGBRFRegressor",
        "xgboost.sklearn.XGBRanker",
        "xgboost.sklearn.XGBRegressor",
    }
)
"""What the supported models hold beyond the types that skops trusts by itself."""


def load_model(path: Path, allow_pickle: bool = False) -> object:
    """Return the model in a file, whose format is told by its content. ONNX stays bytes."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError("expected a model of at most 4 GB.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{error.strerror}.") from error
    text = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    is_zip = content.startswith(b"PK\x03\x04")
    load: Callable[[], object]
    if content.startswith(_ONNX_START):
        return content
    if content.startswith(b"CBM1") or (text.startswith(b"{") and b'"features_info"' in text):
        kind, load = "a CatBoost model", lambda: _catboost(text)
    elif text.startswith(b"{"):
        kind, load = "an XGBoost model", lambda: _xgboost(text)
    elif re.match(rb"tree\s+version=", text):
        kind, load = "a LightGBM model", lambda: _lightgbm(text)
    elif content.startswith(b"\x89HDF") or (is_zip and _NETWORK_MEMBER.search(content)):
        raise UserError(
            "this is a network in PyTorch's or Keras's own format. Export it to ONNX, with "
            'torch.onnx.export(..., external_data=False) or model.export(..., format="onnx").'
        )
    elif is_zip:
        kind, load = "a skops file", lambda: _skops(content)
    elif content.startswith(_PICKLE_STARTS):
        kind, load = "a pickle", lambda: _pickle(path, allow_pickle)
    else:
        raise UserError(
            "expected XGBoost's JSON or UBJ, LightGBM's text, CatBoost's CBM or JSON, ONNX, a "
            'skops file or a pickle. With XGBoost, call save_model("model.json"); with LightGBM, '
            'save_model("model.txt").'
        )
    try:
        return load()
    except UserError:
        raise
    except Exception as error:  # Each library has its own, and a pickle can raise any.
        raise UserError(
            f"cannot be read as {kind} ({complaint(error)}). Save or copy it again."
        ) from error


def _xgboost(content: bytes) -> object:
    import xgboost

    if b"learner" not in content:
        raise UserError(
            'this is not an XGBoost model. Use save_model("model.json"), not dump_model.'
        )
    require_readable(content, xgboost.__version__)
    # XGBoost tells JSON from UBJ by the second byte.
    return xgboost.Booster(model_file=bytearray(re.sub(rb'\A\{\s+"', b'{"', content)))


def _lightgbm(content: bytes) -> object:
    import lightgbm

    text = content.decode().replace("\r\n", "\n")
    # The last line names the categories, so a file without it would give other predictions.
    if "\nend of trees" not in text or ("\nparameters:" in text) != ("\nend of parameters" in text):
        raise UserError("this LightGBM model is cut short. Save or copy it again.")
    # Given the sizes of the trees, LightGBM reads them in threads, where a fault ends the process.
    return lightgbm.Booster(model_str=re.sub(r"(?m)^tree_sizes=.*\n", "", text.rstrip() + "\n"))


def _catboost(content: bytes) -> object:
    if not find_spec("catboost"):
        raise UserError("this is a CatBoost model, and reading one takes: pip install catboost")
    from thinwire.factoring.importers.from_catboost import loaded

    return loaded(content)


def _skops(content: bytes) -> object:
    import skops.io

    needed = skops.io.get_untrusted_types(data=content)
    if unknown := [name for name in needed if name not in _SKOPS_TRUSTED]:
        raise UserError(
            f"this skops file holds {', '.join(unknown[:3])}, which thinwire does not trust. If "
            "you do, load it yourself and pass the model to thinwire.split."
        )
    with checking_boosters():
        return skops.io.loads(content, trusted=needed)


def _pickle(path: Path, allowed: bool) -> object:
    if not allowed:
        raise UserError(
            "this looks like a pickle, and loading one runs whatever code it holds. If you trust "
            "the file, add --allow-pickle (allow_pickle=True in Python); or save it with skops."
        )
    import joblib

    with checking_boosters():
        return joblib.load(path)
