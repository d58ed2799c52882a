import shutil

import pytest
from markdown_it import MarkdownIt

from opsreg.cli import terminal
from opsreg.coverage import Finding, OpCall, Report, Timing
from opsreg.coverage.formats import html, markdown
from opsreg.coverage.results import MODES
from opsreg.registry.routing import Decision

MARKUP = "<img src=x onerror=alert(1)> **a** _b_ `c` | [d](e) [bold]$title &lt; \\"


def call(op, route, flops, module=""):
    routes = dict.fromkeys(MODES, Decision(op, "sm90", route, ""))
    return OpCall(op, "model.py:3", routes, module, {"x": "float32[0.., 8]"}, flops)


DATA = Report(
    (
        call("my::b", "triton", 100),
        call("my::c", "reference", 9, MARKUP),
        call("my::a", "triton", 30),
    ),
    "sm90",
    flops=200,
    graph_breaks=(Finding("model.py:9", "two\nlines \x1b[2J", code=MARKUP),),
    timings=(Timing("my::b", "model.py:3", "triton", 3.0), Timing("relu", "model.py:4", None, 1.0)),
    notes=(MARKUP,),
).as_json()


def test_the_terminal_shows_markup_as_text_and_obeys_no_escape():
    text = terminal.as_text(DATA)
    assert MARKUP in text
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_markdown_shows_markup_as_text():
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown.render(DATA))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert [child.content for child in inline].count(MARKUP) == 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_charts_filters_and_sorts_with_no_network(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    (tmp_path / "report.html").write_text(html.render(DATA), encoding="utf-8")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        for kind in ("request", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto((tmp_path / "report.html").as_uri())
        calls = page.locator("section", has_text="Op calls")

        def listed():
            return calls.locator("tbody tr:visible td:first-child").all_inner_texts()

        assert listed() == ["my::b", "my::c", "my::a"]
        calls.get_by_role("button", name="FLOPs").click()
        assert listed() == ["my::c", "my::a", "my::b"]
        calls.get_by_role("button", name="FLOPs").click()
        assert listed() == ["my::b", "my::a", "my::c"]
        page.get_by_label("Filter the rows").fill("TRITON my::a")
        assert listed() == ["my::a"]
        assert not page.get_by_role("heading", name="Graph breaks").is_visible()

        bar = page.locator("figure", has_text="FLOPs").get_by_role("img").first
        share = bar.locator(".kernel").bounding_box()["width"] / bar.bounding_box()["width"]
        assert share == pytest.approx(0.65, abs=0.01)
        assert (page.locator("td.code").text_content(), page.locator("img").count()) == (MARKUP, 0)
        assert events == [(tmp_path / "report.html").as_uri()]
