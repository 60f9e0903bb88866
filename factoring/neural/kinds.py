"""The kinds of network that `train` offers, and their defaults. JAX is imported on first use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.factoring.neural import architectures
from thinwire.factoring.neural.architectures import Architecture, perceptron
from thinwire.factoring.neural.inputs import learn_inputs
from thinwire.factoring.neural.layers import Network, Weights
from thinwire.factoring.neural.settings import Settings, check_range, refusal
from thinwire.factoring.neural.wiring import wire
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.scores import teacher_scores
from thinwire.factoring.training_task import Task, Trained
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError
from thinwire.operators.models.networks import FLOAT_BITS
from thinwire.operators.models.output import Label

DEFAULT_LOOK_BACK = {"lstm": 8, "conv": 16}
OUR_TEACHER = "auto"

_MANY_ROWS = 50_000
_FOR_TEACHERS = [
    "teacher_features",
    "teacher_classes",
    "save_teacher",
    "temperature",
    "distil_weight",
]


def require_extra() -> None:
    """Refuse to start without what training needs."""
    if not all(map(find_spec, ("jax", "optax", "onnx"))):
        raise UserError('training a network needs JAX: pip install "thinwire[neural]"')


def prepare_pipeline(source: PipelineLike, kind: str, choices: Mapping[str, Any]) -> Pipeline:
    """Return the pipeline with raw windows, if the kind needs them and it has none."""
    require_extra()
    pipeline, look_back = load_pipeline(source), choices.get("look_back")
    if kind not in DEFAULT_LOOK_BACK or choices.get("placement") == "cloud":
        return pipeline
    tables = dict(pipeline.source)
    if "window" not in tables:
        check_range(
            "look_back", length := DEFAULT_LOOK_BACK[kind] if look_back is None else look_back
        )
        tables["window"] = {"length": int(length), "features": ["value", "raw"]}
        return load_pipeline(tables, pipeline.origin)
    if look_back is not None:
        raise UserError(
            f"--look-back: the devices look back over the [window] in {pipeline.origin}. Set its "
            "length there, and leave the option out."
        )
    declared = [own.feature for each in pipeline.features.windows.values() for own in each]
    if any(feature.kind == "sample" for feature in declared):
        return pipeline

    def with_raw(keys: Mapping[str, Any]) -> dict[str, Any]:
        listed = keys["features"]
        return {**keys, "features": [*([listed] if isinstance(listed, str) else listed), "raw"]}

    # What was declared stays, also by default, since a teacher may need it.
    shared = [name for name, keys in tables["devices"].items() if "features" not in keys]
    implied = [own.feature.kind for name in shared[:1] for own in pipeline.features.windows[name]]
    tables["window"] = with_raw({"features": implied, **tables["window"]})
    tables["devices"] = {
        name: with_raw(keys) if keys.get("features") else keys
        for name, keys in tables["devices"].items()
    }
    return load_pipeline(tables, pipeline.origin)


def default_settings(task: Task, kind: str) -> Settings:
    """Return the settings of a kind, for classes or for a number."""
    classifies = task.classes is not None
    # Small data gets more steps for its time from smaller batches.
    batch = 512 if len(task.training) > _MANY_ROWS else 256
    settings = Settings(
        rate_weight=0.009 if classifies else 0.0002, batch=batch, learning_rate=batch / 51_200
    )
    if kind == "conv":
        # Only data from several sites can show which levels hold from one site to the next.
        drifts = classifies and len(set(task.training.site_index.tolist())) > 1
        return replace(
            settings,
            widths=(64, 96, 128),
            cloud_widths=(64,),
            rate_weight=settings.rate_weight / 10,
            batch=64,
            learning_rate=0.005,
            weight_decay=0.05,
            noise=0.1 if classifies else 0.02,
            time_scaling=0.2 if classifies else 0.1,
            drift=0.5 if drifts else 0.0,
        )
    changes: dict[str, dict[str, Any]] = {
        "mlp": {"rate_weight": 0.013} if classifies else {},
        "lstm": {"widths": (32,), "batch": 128, "learning_rate": 0.005},
        "cloud lstm": {"cloud_widths": (64, 64), "batch": 64, "learning_rate": 0.005},
        "ppr": {"rate_weight": 0.0, "learning_rate": 0.01},
    }
    return settings.changed(changes.get(kind, {}))


def train_mlp(task: Task, **choices: Any) -> Bundle:
    """Return the bundle of a perceptron on each device, on each gateway and in the cloud."""

    def build(settings: Settings) -> Architecture:
        local, cloud = perceptron(settings.widths), perceptron(settings.cloud_widths)
        return Architecture("Hierarchical MLP", local, local, cloud)

    return train_network(task, build, "mlp", **choices)


def train_lstm(task: Task, **choices: Any) -> Bundle:
    """Return the bundle of an LSTM over raw windows on each device, or of one in the cloud."""

    def on_devices(settings: Settings) -> Architecture:
        if settings.int8:
            raise UserError(
                "--int8: an LSTM's gates stay in floats, so its codes could differ between CPUs. "
                "Use --placement cloud or --model conv, or leave the option out."
            )
        device = architectures.recurrent(_some(settings, "widths"))
        gateway, cloud = perceptron(Settings.widths), perceptron(settings.cloud_widths)
        return Architecture("LSTM on the devices", device, gateway, cloud, windows=True)

    def in_cloud(settings: Settings) -> Architecture:
        local = perceptron(settings.widths)
        cloud = architectures.recurrent(_some(settings, "cloud_widths"))
        look_back = int(settings.look_back or DEFAULT_LOOK_BACK["lstm"])
        return Architecture("LSTM in the cloud", local, local, cloud, look_back=look_back)

    if choices.get("placement") == "cloud":
        return train_network(task, in_cloud, "cloud lstm", **choices)
    return train_network(task, on_devices, "lstm", **choices)


def train_conv(task: Task, **choices: Any) -> Bundle:
    """Return the bundle of depthwise-separable convolutions over each device's raw windows."""

    def build(settings: Settings) -> Architecture:
        device = architectures.separable(_some(settings, "widths"))
        gateway, cloud = perceptron(Settings.widths), perceptron(settings.cloud_widths)
        return Architecture("Separable convolutions", device, gateway, cloud, windows=True)

    return train_network(task, build, "conv", **choices)


def train_ppr(task: Task, **choices: Any) -> Bundle:
    """Return the bundle of projection pursuit along `k` directions."""
    for name in ("widths", "cloud_widths", "prune"):
        if choices.get(name):
            raise refusal(name, "nothing for ppr, which has no hidden layer", choices[name])
    if isinstance(k := choices.get("k"), Mapping):
        raise refusal("k", "one number for ppr, whose devices share their directions", k)
    directions = (min(max(len(task.classes or ()), 4), 16)) if k is None else k

    def build(settings: Settings) -> Architecture:
        devices = [owner for owner in learn_inputs(task.training, windows=False) if owner]
        senders = len(wire(task.training.pipeline, devices, settings, directions, FLOAT_BITS))
        cloud = architectures.ridge_splines(senders, directions)
        return Architecture("Projection pursuit", perceptron(()), architectures.summing, cloud)

    choices["k"] = directions
    return train_network(task, build, "ppr", **choices)


def train_network(
    task: Task,
    build: Callable[[Settings], Architecture],
    kind: str = "mlp",
    *,
    teacher: object = None,
    teacher_features: Sequence[str] | None = None,
    teacher_classes: Sequence[Label] | None = None,
    allow_pickle: bool = False,
    save_teacher: str | PathLike[str] | None = None,
    **choices: Any,
) -> Bundle:
    """Train any architecture over the hierarchy. `choices` change the `Settings` of `kind`.

    `teacher` is "auto" to train a monolithic one first, or what `teacher.read_teacher` takes.
    """
    require_extra()
    from thinwire.factoring.neural.hierarchy import Hierarchy
    from thinwire.factoring.neural.loop import Goal, Trainer

    settings = default_settings(task, kind).changed(choices)
    for_teacher = {"teacher_features": teacher_features, "teacher_classes": teacher_classes}
    refuse_idle(kind, teacher, choices | for_teacher | {"save_teacher": save_teacher})
    architecture, table = build(settings), task.training
    inputs = learn_inputs(table, architecture.windows)
    devices = [owner for owner in inputs if owner]
    top = wire(table.pipeline, devices, settings, *_default_link(task, kind, len(devices)))

    teach, taught = teaching(
        task,
        teacher,
        lambda: train_teacher(task, architecture.windows, epochs=settings.epochs),
        save_teacher,
        allow_pickle=allow_pickle,
        features=teacher_features,
        classes=teacher_classes,
    )
    model = Hierarchy(table, inputs, top, architecture, settings, Goal.of(task, teach))
    trainer = Trainer(model, task, settings, teach)
    weights = trainer.fit()
    facts = {"settings": settings.plain(), "teacher": taught, "onnxruntime": version("onnxruntime")}

    def exported(weights: Weights, task: Task) -> Bundle:
        bundle = model.bundle(weights, task.training)
        bundle.cloud.report["network"] |= facts
        return bundle

    def again(task: Task) -> Bundle:
        return exported(trainer.carry_on(weights, task), task)

    return Trained(exported(weights, task), again, starts_anew=False)


def teaching(
    task: Task,
    teacher: object,
    train_ours: Callable[[], Bundle],
    save_to: str | PathLike[str] | None,
    **reading: Any,
) -> tuple[Callable[[FeatureTable], Floats] | None, dict[str, Any] | None]:
    """Return what gives a teacher's answers, and what the report says of it. Both may be None."""
    if teacher is None:
        return None, None
    from thinwire.factoring.neural.teacher import read_teacher, soft_labels

    if isinstance(teacher, str) and teacher == OUR_TEACHER:
        teacher = train_ours()
    ready = read_teacher(teacher, task.training, task_classes=task.classes, **reading)
    if save_to is not None:
        ready.save(save_to)
    teach = partial(soft_labels, ready, classes=task.classes)
    return teach, {
        "model": ready.cloud.report.get("model"),
        "id": ready.id,
        "file": None if save_to is None else Path(save_to).name,
        **teacher_scores(task, teach),
    }


def train_teacher(task: Task, windows: bool = False, **choices: Any) -> Bundle:
    """Return our own teacher: a wide perceptron, or wide convolutions over raw windows."""
    if windows:
        network = architectures.separable((128, 192, 256))
        return train_monolith(task, network, "Monolithic convolutions", "conv", **choices)
    return train_monolith(task, perceptron((256, 256)), "Monolithic MLP", **choices)


def train_monolith(
    task: Task, network: Network, name: str, kind: str = "mlp", **choices: Any
) -> Bundle:
    """Train one network over all features, as `kind` is trained. With "conv" it takes windows."""
    require_extra()
    from thinwire.factoring.neural.loop import Goal, fit
    from thinwire.factoring.neural.monolith import Monolith

    settings = default_settings(task, kind).changed(choices)
    model = Monolith(task.training, network, kind in DEFAULT_LOOK_BACK, settings, Goal.of(task))
    return model.bundle(fit(model, task, settings), task.training, name)


def refuse_idle(kind: str, teacher: object, choices: Mapping[str, Any]) -> None:
    """Refuse a choice that would have no effect."""
    needs = {
        "--model lstm": ("lstm" in kind, ["placement"]),
        "--model lstm or conv": ("lstm" in kind or kind == "conv", ["look_back"]),
        "--model conv, or lstm on the devices": (kind in DEFAULT_LOOK_BACK, ["time_scaling"]),
        "--teacher": (teacher is not None, _FOR_TEACHERS),
    }
    for needed, (met, names) in needs.items():
        for name in () if met else filter(choices.get, names):
            raise UserError(f"--{name.replace('_', '-')} applies only with {needed}.")


def _default_link(task: Task, kind: str, devices: int) -> tuple[int, int]:
    """Return `k` and `bits`. The fewer devices there are, the more each has to say."""
    if kind == "ppr":
        return 1, FLOAT_BITS
    if task.classes is None:
        return max(ceil(4 / max(devices, 1)), 2), 4
    if kind == "conv":
        return max(ceil(16 / max(devices, 1)), 4), 4
    return max(ceil(12 / max(devices, 1)), 3), 2


def _some(settings: Settings, name: str) -> list[int]:
    if not (widths := list(getattr(settings, name))):
        raise refusal(name, "at least one width", widths)
    return widths
