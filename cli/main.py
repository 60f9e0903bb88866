"""The `thinwire` command."""

import faulthandler
import os
import sys
from importlib import import_module
from pathlib import Path

import click

from thinwire.operators.errors import UserError

# Each name is a module here with a click command called `command`. Listing the summaries
# spares `thinwire --help` from importing any of them.
COMMANDS = {
    "demo": "Train, split and replay on simulated sensors.",
    "init": "Draft a pipeline file from a recording.",
    "features": "Write the features that the devices will compute.",
    "split": "Split a trained model into a bundle.",
    "train": "Train a model and split it into a bundle.",
    "tune": "Find the fewest bytes for the accuracy you need.",
    "inspect": "Show what each device sends and why.",
    "replay": "Run a recording through the device and cloud flows.",
    "export": "Write a device as a C library for a microcontroller.",
    "up": "Run Mosquitto and Kafka on loopback.",
    "enrol": "Issue credentials and access rules for sites.",
    "edge": "Run devices and gateways.",
    "bridge": "Carry frames from MQTT to Kafka.",
    "cloud": "Join frames from Kafka and emit predictions.",
    "status": "Watch sites and devices.",
    "rollout": "Change the model on a running fleet.",
    "refresh": "Train a bundle's model again on new recordings.",
    "load": "Load-test brokers and jobs with simulated sites.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise click.UsageError(f'no command "{cmd_name}". There are: {", ".join(COMMANDS)}.')
        command: click.Command = import_module(f"thinwire.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="thinwire")
def thinwire() -> None:
    """Streaming ML inference across many sensor devices, on the fewest possible bytes."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits 2, and a failing disk or network exits 1."""
    try:
        sys.exit(thinwire.main(arguments, prog_name="thinwire", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        _fail(error.format_message(), 2)
    except click.ClickException as error:
        _fail(f"error: {error.format_message()}", 2)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except OSError as error:
        _fail(f"error: {error}", 1)
    except click.Abort:
        sys.exit(130)


def run() -> None:
    """The program: `main`, with what native code prints held back unless something breaks.

    Bytewax answers any exception in a flow, a user's mistake or Ctrl-C too, with a Rust panic
    on standard error.
    """
    import tempfile

    sys.stderr = open(os.dup(2), "w", 1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.enable(sys.stderr)
    try:
        held = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
    except OSError:  # A job must start on a full disk too: sending is how a device frees it.
        held = Path(os.devnull).open("w+")  # noqa: SIM115
    with held:
        os.dup2(held.fileno(), 2)
        try:
            main()
        except Exception:
            held.seek(0)
            sys.stderr.write(held.read(1 << 16))
            raise


def _fail(message: str, status: int) -> None:
    click.echo(message, err=True)
    sys.exit(status)
