"""From the words of a command line to a finished run, or to a short message."""

import os
import sys
import warnings
from collections.abc import Sequence

from jsonargparse import ArgumentError

from lightning_utils.cli.compare import compare
from lightning_utils.cli.config import bounded_configs
from lightning_utils.cli.errors import SHOW_TRACEBACK, is_a_fault_in_training, summary, summary_of_parsing
from lightning_utils.cli.export import export
from lightning_utils.cli.parser import parsing
from lightning_utils.cli.quantize import write_quantized
from lightning_utils.cli.run import Run


def main(args: Sequence[str] | None = None) -> None:
    """Run the command with the words of the command line or, from Python, with `args`, where errors are raised.

    >>> def sweep(seeds):
    ...     for seed in seeds:
    ...         main(["fit", "--config", "run.yaml", "--seed_everything", str(seed)])
    """
    if "" not in sys.path:
        sys.path.append("")  # so that a config can name a class in a file in the current folder, as under `python -m`
    run = Run()
    with warnings.catch_warnings(), bounded_configs():
        # These are about what Lightning itself calls, which the user cannot change.
        warnings.filterwarnings("ignore", ".*LeafSpec")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"lightning\.")
        try:
            with parsing(list(sys.argv[1:] if args is None else args)) as request:
                others = {"compare": compare, "export": export, "quantize": write_quantized}
                others.get(request.subcommand, run.run)(request)
        except ArgumentError as error:
            print(summary_of_parsing(error), file=sys.stderr)
            raise SystemExit(2) from None
        except Exception as error:
            if args is not None or os.environ.get(SHOW_TRACEBACK) or is_a_fault_in_training(error, run.has_trained):
                raise
            print(summary(error), file=sys.stderr)
            raise SystemExit(1) from None
