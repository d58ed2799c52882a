import json

import pytest

import opsreg
from opsreg.coverage import Finding, OpCall, Report, locks
from opsreg.coverage.results import MODES
from opsreg.registry.routing import Decision


def report(text="", breaks=(), op="my::op"):
    """`a.0=k b=reference` is a call in each of two modules, with its route."""
    calls = (word.split("=") for word in text.split())
    made = [
        OpCall(op, "m.py:1", dict.fromkeys(MODES, Decision(op, "sm90", route, "")), module)
        for module, route in calls
    ]
    return Report(tuple(made), "sm90", graph_breaks=tuple(breaks))


@pytest.mark.parametrize(
    ("before", "after", "diff"),
    [
        ("a=k", "a=k", None),
        ("a=reference", "a=k", None),
        ("a.0=k a.1=k", "a.0=k", None),
        ("a.0=k", "a.0=k a.1=k", None),
        ("a.0=reference", "a.0=reference a.1=reference", None),
        ("a=k", "renamed=k", None),
        ("a=k b=reference", "a=k renamed=reference", None),
        ("a=k b=k", "a=k", None),
        ("", "a=reference", None),
        ("a=reference", "", None),
        ("a=k", "a=reference", ("k", "reference")),
        ("a=k", "a=slower", ("k", "slower")),
        ("a.0=k a.1=k", "a.0=k a.1=reference", ("k", "reference")),
        ("a.0=k", "a.0=k a.1=reference", ("k", "reference")),
        ("a=k", "renamed=reference", ("k", "reference")),
        ("a=k b=reference", "a=reference b=k", ("k", "reference")),
        ("a=k b=reference", "renamed=reference b=reference", ("k", "reference")),
        ("a=k", "", ("k", "not called")),
    ],
)
def test_only_leaving_a_kernel_is_a_regression(before, after, diff):
    lines = locks.regressions(locks.of(report(before)), report(after))
    assert [x.partition(",")[0] for x in lines if "eager" in x] == (
        [f"- eager: {diff[0]}", f"+ eager: {diff[1]}"] if diff else []
    )


def test_a_kernel_that_the_op_prefers_is_no_regression():
    old, new = (report(f"a={x}", op="opsreg::hstu_attention") for x in ("triton", "hopper"))
    assert not locks.regressions(locks.of(old), new)
    assert locks.regressions(locks.of(new), old)


def test_a_break_is_known_by_more_than_its_line():
    def new(*now):
        lock = locks.of(report(breaks=[Finding("m.py:3", "Print: x", "", "f", "print(x)")]))
        return locks.regressions(lock, report(breaks=now))

    moved = Finding("m.py:9", "Print: y", "", "f", "print(x)")
    assert new() == new(moved) == []
    assert new(Finding("m.py:3", "Print: y", "", "f", "print(y)")) == []
    assert new(Finding("m.py:3", "Reworded", "", "f", "print(x)")) == []
    assert new(Finding("m.py:3", "Branch", "", "f", "if x:")) == ["+ graph break at m.py:3: Branch"]
    second = Finding("m.py:2", "Print: y", "", "f", "print(y)")
    assert new(second, moved) == ["+ graph break at m.py:2: Print: y"]


GOOD = locks.of(report("a=k"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "the file holds list"),
        ("[" * 10**5, "recursion"),
        (json.dumps(GOOD | {"format": 2}), "its format is 2, but this opsreg reads 1"),
        (json.dumps(GOOD | {"target": "h100"}), "target is 'h100'"),
        (json.dumps(GOOD | {"calls": None}), 'needs "calls", of type list'),
        (json.dumps(GOOD | {"calls": [{"op": "my::op"}]}), r'calls\[0\] needs "module"'),
    ],
    ids=range(7),
)
def test_a_damaged_lock_is_named(text, cause, tmp_path):
    (tmp_path / "routes.lock").write_text(text)
    with pytest.raises(opsreg.ArgumentError, match=f"routes.lock cannot be used: .*{cause}"):
        locks.read(tmp_path / "routes.lock")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_survives_an_editor(encoding, tmp_path):
    text = json.dumps(GOOD, indent=4, sort_keys=True)
    (tmp_path / "routes.lock").write_text(text, encoding=encoding, newline="\r\n")
    assert locks.read(tmp_path / "routes.lock") == GOOD
