"""The cache of a user's own dataset follows its options and its code."""

import enum
import re
from functools import partial

import numpy as np
import pytest
import torch

from lightning_utils.data import Contents, Facts, FileDataModule, Samples
from tests.data import formats

Count = enum.Enum("Count", {"TWO": 2, "THREE": 3})


def returning(number):
    return lambda: number


class Counted(FileDataModule):
    """It has as many classes as `count` makes of its option."""

    facts, reads = Facts("photos", channels=3, image_size=4), []

    def __init__(self, option=None):
        super().__init__(".", test_split=0.2)
        self.option = option

    def count(self):
        x = self.option
        return x() if callable(x) else x.groups if isinstance(x, re.Pattern) else getattr(x, "value", None) or len(x)

    def read_files(self, files):
        self.reads.append(self)
        return Contents(train=Samples(files.names, [i % self.count() for i in range(len(files.names))]))


@pytest.fixture(autouse=True)
def _photos():
    formats.write("photos", formats.class_folders(10))


@pytest.mark.parametrize(
    "option",
    [
        *(range, np.arange, torch.arange, Count, returning),
        lambda n: set(range(n)),
        lambda n: [{"a": [returning(i)]} for i in range(n)],
        lambda n: partial(int, n),
        lambda n: lambda count=n: count,
        lambda n: re.compile("(.)" * n),
    ],
)
def test_another_option_reads_the_files_again_and_an_equal_one_does_not(option):
    modules = [Counted(option(n)) for n in (2, 3, 3)]
    assert [module.num_classes for module in modules] == [2, 3, 3]
    assert [any(module is read for read in Counted.reads) for module in modules] == [True, True, False]


@pytest.mark.parametrize("kind", [staticmethod, classmethod, property])
def test_an_edited_method_reads_the_files_again(kind):
    def edition(number):
        members = {"number": kind(number), "count": lambda self: self.number if kind is property else self.number()}
        return type("Edited", (Counted,), members)()

    assert [edition(number).num_classes for number in (lambda *_: 2, lambda *_: 3)] == [2, 3]
