"""Lightning's parser, with short errors."""

from collections.abc import Collection
from typing import Any, NoReturn

from jsonargparse import ArgumentError
from lightning.pytorch.cli import LightningArgumentParser

from lightning_utils.cli.errors import clipped, original_error


class Parser(LightningArgumentParser):
    """Leaves the list of all options out of its errors, and lets the data supply a function's arguments."""

    def add_function_arguments(self, *args: Any, linked_targets: Collection[str] = (), **kwargs: Any) -> list[str]:
        # jsonargparse hands `linked_targets` to classes and functions alike, but takes them only for a class.
        return super().add_function_arguments(
            *args, **{**kwargs, "skip": {*linked_targets, *(kwargs.get("skip") or ())}}
        )

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # this parser is for a nested class, and the outer parser reports the error
            raise ArgumentError(None, message) from ex
        if ex is not None and (cause := original_error(ex)) is not ex:
            message = f"{message.splitlines()[0]} {cause}"
        self.exit(
            2,
            f"lightning-utils: error: {clipped(message)}\n`lightning-utils fit --help` lists the options, and "
            "`--data.help CLASS` or `--model.net.help CLASS` those of a class.\n",
        )
