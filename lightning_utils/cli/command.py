"""From the words of a command line to a finished run, or to a short message."""

import os
import sys
import warnings
from collections.abc import Sequence

from lightning_utils.cli import export
from lightning_utils.cli.application import Application
from lightning_utils.cli.errors import is_a_fault_in_training, summary

_SHOW_TRACEBACK = "LIGHTNING_UTILS_TRACEBACK"


def main(args: Sequence[str] | None = None) -> None:
    """Run the command with the words of the command line or, from Python, with `args`, where errors are raised.

    >>> def sweep(seeds):
    ...     for seed in seeds:
    ...         main(["fit", "--config", "run.yaml", "--seed_everything", str(seed)])
    """
    words = list(sys.argv[1:] if args is None else args)
    if "" not in sys.path:
        sys.path.append("")  # so that a config can name a class in a file in the current folder, as under `python -m`
    with warnings.catch_warnings():
        # Lightning advises more workers, which would only slow whole-batch loaders down.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        # These are about what Lightning itself calls, which the user cannot change.
        warnings.filterwarnings("ignore", ".*LeafSpec")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"lightning\.")
        application, is_export = Application(words), words[:1] == ["export"]
        try:
            if is_export:
                export.main(words[1:])
            else:
                application.run(from_python=args is not None)
        except Exception as error:
            is_raised = args is not None and not is_export
            if is_raised or os.environ.get(_SHOW_TRACEBACK) or is_a_fault_in_training(error, application.steps_taken):
                raise
            print(summary(error, _SHOW_TRACEBACK), file=sys.stderr)
            raise SystemExit(1) from None
