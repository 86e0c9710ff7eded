"""The public API is what `api.txt` lists. To rewrite that file after an addition: `python -m tests.test_api`."""

import functools
import importlib
import inspect
import pkgutil
import re

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import Metric

import lightning_utils
from tests.helpers import ROOT

LISTED = ROOT / "tests" / "api.txt"
HOOKS = {
    name for base in (Callback, ModelCheckpoint, LightningDataModule, LightningModule, Metric) for name in dir(base)
}


def public():
    """Each exported name, and the methods and properties that we add to each exported class."""
    for found in pkgutil.iter_modules(lightning_utils.__path__):
        module = importlib.import_module(f"lightning_utils.{found.name}")
        for name in getattr(module, "__all__", ()):
            yield f"{found.name}.{name}", getattr(module, name)
    for name in lightning_utils.__all__:
        yield name, getattr(lightning_utils, name)


def members(thing):
    ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("lightning_utils")]
    found = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in sorted(found.items())
        if not name.startswith("_") and name not in HOOKS
        if inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
    }


def arguments(thing):
    if not callable(thing) or BaseException in getattr(thing, "__mro__", ()):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return re.sub(r"<class '([\w.]*\.)?(\w+)'>", r"\2", str(inspect.Signature(parameters)))


def listing():
    first, lines = {}, []
    for name, thing in public():
        if first.setdefault(thing, name) != name:
            lines.append(f"{name} = {first[thing]}")
            continue
        lines.append(name + arguments(thing))
        if added := [f".{attribute}{arguments(member)}" for attribute, member in members(thing).items()]:
            lines.append("    " + ", ".join(added))
    return lines


def test_the_api_is_the_listed_one():
    assert listing() == LISTED.read_text().splitlines()


def test_every_public_name_has_a_docstring_with_an_example():
    for name, thing in public():
        assert ">>> " in (thing.__doc__ or ""), name
        assert not thing.__doc__.startswith(f"{thing.__name__}("), name  # what a dataclass makes up
        for attribute in members(thing):
            assert inspect.getdoc(getattr(thing, attribute)), f"{name}.{attribute}"


if __name__ == "__main__":
    LISTED.write_text("\n".join(listing()) + "\n")
