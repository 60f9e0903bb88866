"""The options of `thinwire train` that apply to networks alone."""

from pathlib import Path
from typing import Any

import click

from thinwire.cli.console import PATH, F, option
from thinwire.operators.errors import UserError

NETWORKS = ("mlp", "lstm", "conv", "ppr")


def widths(text: str) -> tuple[int, ...]:
    """Read "48,48". An empty text is no hidden layer."""
    try:
        return tuple(int(width) for width in text.split(",") if width.strip())
    except ValueError:
        raise ValueError(f'expected whole numbers such as 48,48, got "{text}".') from None


def by_device(text: str) -> int | dict[str, int]:
    """Read "3", "torso=4" or "2,torso=4"."""
    entries = [entry.rpartition("=") for entry in text.split(",")]
    try:
        numbers = {name.strip() or "*": int(number) for name, _, number in entries}
    except ValueError:
        numbers = {}
    if len(numbers) != len(entries):
        raise ValueError(f'expected a number, or one for each as in 2,torso=4; got "{text}".')
    return numbers["*"] if numbers.keys() == {"*"} else numbers


def names(text: str) -> list[str]:
    """Read "a,b,c"."""
    return [name.strip() for name in text.split(",")]


_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "k": (by_device, "N[,DEVICE=N]", "Outputs that a device sends."),
    "bits": (by_device, "N[,DEVICE=N]", "Bits of each output: 1 to 8, or 32 for floats."),
    "rate-weight": (float, "X", "What an estimated bit costs in the loss."),
    "device-dropout": (float, "SHARE", "Training rows in which a device is silent."),
    "widths": (widths, "N,N", "Hidden layers on a device."),
    "cloud-widths": (widths, "N,N", "Hidden layers in the cloud."),
    "placement": (str, "devices|cloud", "Where an LSTM runs."),
    "look-back": (int, "TICKS", "What lstm and conv see, if the pipeline has no [window]."),
    "epochs": (float, "N", "Passes over the training rows."),
    "batch": (int, "ROWS", "Rows in a training step."),
    "learning-rate": (float, "X", "The peak of the schedule."),
    "weight-decay": (float, "X", "AdamW's."),
    "noise": (float, "X", "Augment with noise of this many deviations."),
    "time-scaling": (float, "SHARE", "Augment with windows played faster or slower."),
    "drift": (float, "X", "Augment with a gain and an offset for each channel."),
    "int8": (bool, "", "Train for integer operators, and export those."),
    "prune": (float, "SHARE", "Remove this share of each hidden layer."),
    "prune-weight": (float, "X", "The penalty that prepares for pruning."),
    "teacher": (str, "FILE|auto", "Imitate this model, or a monolithic one trained first."),
    "teacher-features": (names, "A,B", "The teacher's features in order, if it has no names."),
    "teacher-classes": (names, "A,B", "The teacher's classes in order, if it numbers them."),
    "save-teacher": (PATH, "FILE", "Where to keep the teacher; by default beside the bundle."),
    "allow-pickle": (bool, "", "Load a pickled teacher, which runs the code in it."),
    "temperature": (float, "T", "Softens the teacher's probabilities."),
    "distil-weight": (float, "X", "The weight of the teacher, against 1 for the target."),
}


def network_options(function: F) -> F:
    """Declare the options. Each is None unless given, since the defaults depend on the kind."""
    for name, (kind, metavar, text) in reversed(_OPTIONS.items()):
        form = {"is_flag": True} if kind is bool else {"type": kind, "metavar": metavar}
        function = option(f"--{name}", default=None, help=f"Networks: {text}", **form)(function)
    return function


def check_written(name: str, path: Path, *others: Path) -> None:
    """Refuse an option's file if it cannot be written, or is one that training reads."""
    from thinwire.recordings.writer import check_output

    given = click.get_current_context().params
    inputs = [given.get("pipeline"), *given.get("recordings", ()), *given.get("test", ()), *others]
    try:
        check_output(path, inputs)
    except UserError as error:
        raise UserError(str(error).replace("Give -o ", f"Give {name} ")) from None


def network_choices(choices: dict[str, Any], output: Path) -> dict[str, Any]:
    """Return a command's choices without the network options that were not given.

    No file that the command writes may be one that it reads.
    """
    teacher = [Path(choices["teacher"])] if choices["teacher"] else []
    check_written("-o", output, *teacher)
    own = {name.replace("-", "_"): f"--{name}" for name in _OPTIONS}
    given = {name: at for name, at in choices.items() if name not in own or at is not None}
    if given["false_alarms"] is None:
        del given["false_alarms"]
    elif given["model"] != "anomaly":
        raise UserError("--false-alarms applies to anomaly detectors. Add --model anomaly.")
    if (model := given["model"]) not in NETWORKS:
        context = click.get_current_context()
        for name in own.keys() & given.keys():
            # THINWIRE_ALLOW_PICKLE, say, may be set for the sake of another command.
            if context.get_parameter_source(name) == click.ParameterSource.COMMANDLINE:
                raise UserError(
                    f'{own[name]} applies to networks, not to "{model}". Add --model with one of '
                    f"{', '.join(NETWORKS)}."
                )
        return {name: at for name, at in given.items() if name not in own}
    if "teacher" in given:
        # The default file may well be the teacher, kept from an earlier run.
        own_model = teacher if "save_teacher" in given else []
        kept = given.setdefault("save_teacher", output.with_name(f"{output.name}.teacher"))
        check_written("--save-teacher", kept, *own_model)
        if kept.resolve() == output.resolve():
            raise UserError(f"--save-teacher: {kept} is also the bundle. Give it another name.")
    return given
