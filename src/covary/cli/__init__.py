"""The command-line interface. NumPy and SciPy are imported only when a command runs."""

import codecs
import gc
import signal
import sys
from collections.abc import Sequence
from io import TextIOWrapper

from cyclopts import CycloptsError

from covary.cli.commands import app
from covary.core.errors import InputError


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Encode "≤" as "<=", and other characters that the terminal lacks as escape sequences."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].replace("≤", "<=")
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Invalid input prints an error message and exits with status 2."""
    if isinstance(sys.stdout, TextIOWrapper):  # an unencodable name must not abort the run
        codecs.register_error("covary", _replace_unencodable)
        sys.stdout.reconfigure(errors="covary")
    # Imports create a million long-lived objects and no garbage, so collect less often.
    if arguments is None:
        gc.set_threshold(100_000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # run clean-up handlers on SIGTERM
    try:
        app(arguments, exit_on_error=False, result_action="return_value")
    except CycloptsError:  # cyclopts has already printed the message
        sys.exit(2)
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(
            f"Error: out of memory. Use fewer features, modes or resamples. {error}",
            file=sys.stderr,
        )
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    if arguments is None:  # the interpreter would scan all objects several times as it exits
        gc.freeze()
