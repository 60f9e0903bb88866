"""`python -m thinwire.cli`, for where the `thinwire` script is not on the path."""

from thinwire.cli.main import run

run()
