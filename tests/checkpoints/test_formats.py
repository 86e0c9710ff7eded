import pytest

from lightning_utils.checkpoints.formats import Format

STEPS = Format("The list", [lambda old: {"steps": [*old["steps"], 2]}, lambda old: {"steps": [*old["steps"], 3]}])


@pytest.mark.parametrize(("version", "steps"), [(1, [2, 3]), ("1", [2, 3]), (2, [3]), (3, [])])
def test_each_older_version_takes_the_migrations_after_it(version, steps):
    stored = {"version": version, "steps": []}
    assert STEPS.read(stored) == {"version": 3, "steps": steps}
    assert stored == {"version": version, "steps": []}


@pytest.mark.parametrize(
    ("version", "message"),
    [(4, "The list has format version 4.*Upgrade"), *[(bad, "The list is damaged") for bad in (None, 0, -1, "x", 1.5)]],
)
def test_a_newer_version_is_told_from_a_damaged_one(version, message):
    with pytest.raises(ValueError, match=message):
        STEPS.read({"version": version})
