"""The pytest plugin: `pytest --opsreg MODULE` runs the conformance suite on a module's ops.

Pytest loads it in every run, so it stands outside the package and imports torch only when used.
"""

from collections.abc import Iterator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "a file or module whose ops go through opsreg's conformance suite"
    group = parser.getgroup("opsreg")
    group.addoption("--opsreg", action="append", default=[], metavar="MODULE", help=about)
    group.addoption("--opsreg-full", action="store_true", help="every sample, and packages")
    parser.addini("opsreg_modules", about, type="args")


@pytest.hookimpl(tryfirst=True)  # Before -k selects.
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    listed = config.getini("opsreg_modules")
    modules = [str(config.rootpath / m) if m.endswith(".py") else m for m in listed]
    if modules := config.getoption("--opsreg") or modules:
        parent = _Suite.from_parent(session, name="opsreg", nodeid="opsreg", modules=modules)
        items += session.genitems(parent)


class _Suite(pytest.Collector):
    def __init__(self, *, modules: list[str], **options: Any) -> None:
        super().__init__(**options)
        self._modules = modules

    def collect(self) -> Iterator[pytest.Item]:
        from opsreg import OpsregError, testing
        from opsreg.cli.models import declared_by

        try:
            for op in declared_by(self._modules):
                for case in testing.cases(op, full=self.config.getoption("--opsreg-full")):
                    yield _Case.from_parent(self, name=str(case), case=case)
        except OpsregError as error:
            raise self.CollectError(str(error)) from None


class _Case(pytest.Item):
    def __init__(self, *, case: Any, **options: Any) -> None:
        super().__init__(**options)
        self._case = case
        self.user_properties.append(("opsreg", case.labels))

    def runtest(self) -> None:
        if (outcome := self._case.outcome()).fault:
            pytest.fail(outcome.fault, pytrace=False)
        if outcome.not_run:
            pytest.skip(f"not run: {outcome.not_run}")

    def reportinfo(self) -> tuple[str, None, str]:
        return "opsreg", None, self.name


def pytest_terminal_summary(terminalreporter: Any) -> None:
    kinds = "passed", "failed", "skipped"
    reports = (r for kind in kinds for r in terminalreporter.stats.get(kind, ()))
    ours = [(r, v) for r in reports for k, v in getattr(r, "user_properties", ()) if k == "opsreg"]
    if not ours:
        return
    from opsreg.testing import suite

    terminalreporter.section("opsreg conformance")
    outcomes = [
        suite.Outcome._make([*labels, "failed" * report.failed, "skipped" * report.skipped])
        for report, labels in ours
    ]
    for name, (headers, *rows) in suite.tabulated(outcomes).items():
        for first, *cells in ((name, *headers[1:]), *rows, ("",)):
            line = f"{first:{max(len(name), 16)}}" + "".join(f"  {cell:12}" for cell in cells)
            terminalreporter.line(line.rstrip())
