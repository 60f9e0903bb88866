"""`train --exits`: a network with early exits, and the policy that chooses between them."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.factoring.neural import kinds
from thinwire.factoring.neural.architectures import Architecture, perceptron, separable
from thinwire.factoring.neural.inputs import learn_inputs
from thinwire.factoring.neural.settings import Settings, refusal
from thinwire.factoring.neural.wiring import wire
from thinwire.factoring.offload.policy import with_exits
from thinwire.factoring.training_task import Task
from thinwire.operators.errors import UserError
from thinwire.operators.models.networks import FLOAT_BITS

KINDS = ("mlp", "conv")
_K, _BITS = 16, 4
_CLOUD_BLOCKS = (128, 128)


def learning_pipeline(source: PipelineLike, kind: str, exits: bool) -> Pipeline:
    """Return the pipeline, which `exits` makes "learnt" if it does not say."""
    pipeline = load_pipeline(source)
    if exits and "offload" not in pipeline.source:
        pipeline = load_pipeline({**pipeline.source, "offload": "learnt"}, pipeline.origin)
    if exits and not pipeline.offload.is_learnt:
        raise UserError(
            f'{pipeline.origin}: offload: --exits needs "learnt", got "{pipeline.offload.mode}".'
        )
    if pipeline.offload.is_learnt and kind not in KINDS:
        raise UserError(
            f'--model: exits and offload = "learnt" need {" or ".join(KINDS)}, got "{kind}". For '
            'that model, choose offload = "never" or "always".'
        )
    return pipeline


def train_exits(
    task: Task,
    kind: str,
    *,
    teacher: object = None,
    teacher_features: Any = None,
    teacher_classes: Any = None,
    allow_pickle: bool = False,
    save_teacher: str | PathLike[str] | None = None,
    **choices: Any,
) -> Bundle:
    """Train as `kinds.train_network` does, with exits on the top node, and learn the policy."""
    kinds.require_extra()
    from thinwire.factoring.neural.loop import Goal, fit
    from thinwire.factoring.offload import exit_networks

    if task.classes is None:
        raise UserError(
            "--exits: the target is a number, and only classes have a confidence to decide by. "
            'Choose offload = "never" or "always".'
        )
    for_teacher = {"teacher_features": teacher_features, "teacher_classes": teacher_classes}
    kinds.refuse_idle(kind, teacher, choices | for_teacher | {"save_teacher": save_teacher})
    pipeline, plain, windows = task.training.pipeline, _in_the_cloud(task), kind == "conv"
    table = plain.training
    inputs = learn_inputs(table, windows)
    devices = [owner for owner in inputs if owner]
    sends_map = windows and devices == [pipeline.offload.node]
    settings = _settings(task, kind, sends_map, choices)
    (top,) = wire(pipeline, devices, settings, _K if len(devices) == 1 else _K // 4, _BITS)
    if top.bits == FLOAT_BITS:
        raise refusal("bits", "from 1 to 8 with --exits", top.bits)

    widths, cloud_widths = settings.widths, settings.cloud_widths
    if sends_map:
        positions = -(-inputs[top.node].scaling.sources.shape[1] // exit_networks.MAP_STRIDE)
        branches = exit_networks.separable_branches(widths, cloud_widths, top.k, positions)
        top = replace(top, k=top.k * positions)
    else:
        gateway_widths = Settings.widths if windows else widths
        branches = exit_networks.perceptron_branches(gateway_widths, cloud_widths)
    name = f"{'Separable convolutions' if windows else 'Hierarchical MLP'} with exits"
    device = separable(widths) if windows else perceptron(widths)
    architecture = Architecture(name, device, branches.offloaded, branches.cloud, windows)

    teach, taught = kinds.teaching(
        plain,
        teacher,
        lambda: kinds.train_teacher(plain, windows, epochs=settings.epochs),
        save_teacher,
        allow_pickle=allow_pickle,
        features=teacher_features,
        classes=teacher_classes,
    )
    model = exit_networks.ExitHierarchy(table, inputs, [top], architecture, settings, Goal.of(task))
    weights = fit(model.with_branches(branches), plain, settings, teach)
    bundle = model.bundle(weights, table)
    (shallow, few), (deep, many) = model.exits(weights, bundle)
    bundle.cloud.report["network"] |= {
        "settings": settings.plain(),
        "teacher": taught,
        "onnxruntime": version("onnxruntime"),
        "exits": {"shallow": few, "deep": many},
    }
    return with_exits(Bundle(pipeline, bundle.parts, bundle.cloud), task, shallow, deep)


def _settings(task: Task, kind: str, sends_map: bool, choices: Mapping[str, Any]) -> Settings:
    # An offloaded tick travels alone, so nothing is gained by codes that stay the same.
    settings = replace(kinds.default_settings(task, kind), rate_weight=0.0)
    if sends_map:
        settings = replace(settings, cloud_widths=_CLOUD_BLOCKS)
    settings = settings.changed(choices)
    if len(settings.widths) < 2:
        raise refusal("widths", "at least two with --exits, one for each", list(settings.widths))
    return settings


def _in_the_cloud(task: Task) -> Task:
    """Return the task with a pipeline for which bundles need no exits, such as a teacher's."""
    tables = (task.training, task.validation, task.test)
    training, validation, test = (it.without_offloading() for it in tables)
    return replace(task, training=training, validation=validation, test=test)
