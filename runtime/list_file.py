"""Reading a list that a user has saved, such as of sites or of devices."""

from pathlib import Path

from thinwire.operators.errors import UserError

MAX_FILE_BYTES = 64 << 20


def read_list_file(path: Path) -> str:
    """Return its text, with no byte order mark and with plain newlines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: expected text in UTF-8. Save it as that.") from error
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"{path}: expected a list of at most 64 MB.")
    return text
