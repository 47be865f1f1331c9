"""The page in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.pages import Page, response, write_run

pytestmark = pytest.mark.slow

OFF_THE_NETWORK = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror=ran=1><b>{{ 1 }} &amp; <!-- $&"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH; on Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFF_THE_NETWORK.split())


@pytest.fixture
def visit(browser, tmp_path):
    """Fails a test whose page logs an error or asks for anything but itself."""
    tab, faults, path = browser.new_page(offline=True), [], tmp_path / "page.html"
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))

    def open_report(*runs):
        tab.goto(Page(path, *runs).path.as_uri())
        return tab

    yield open_report
    tab.close()
    assert not faults


def drawn(chart):
    chart.scroll_into_view_if_needed()
    chart.locator(".trace, .hm").first.wait_for(state="attached")
    return chart


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def test_the_charts_of_every_kind_of_run_are_drawn(visit, trained, controlled, evaluated, ranked):
    tab = visit(trained, controlled, evaluated, ranked)
    assert len(texts(tab, "section h2")) == 8
    charts = tab.locator("details[open] .chart").all()
    assert len([drawn(chart) for chart in charts]) > 20
    tab.get_by_text("GRPO: completions/*").click()
    assert drawn(tab.locator("figure", has_text="completions/max_length").first).locator(".point").count() > 0
    tab.set_viewport_size({"width": 400, "height": 800})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 400")


def test_a_run_can_be_hidden_from_the_curves(visit, tmp_path):
    tab = visit(*(write_run(tmp_path / name, [{"step": 1, "reward": 1}]) for name in ("one", "two")))
    chart = drawn(tab.locator("#curves .chart"))
    assert chart.locator(".trace").count() == 2
    tab.get_by_label("two").uncheck()
    assert chart.locator(".trace").count() == 1


def test_groups_are_searched_filtered_and_paired_early_against_late(visit, tmp_path):
    responses = [
        response(1, "apples", "no idea", 0.0, advantage=-1.0, finish_reason="length"),
        response(1, "apples", "Four (4)", 1.0, advantage=1.0),
        response(2, "apples", "4", 1.0, advantage=0.0),
        response(2, "apples", "it is 4", 1.0, advantage=0.0),
        response(3, "pears", "lost", None, advantage=None),
        response(3, "pears", "nine", -0.5, advantage=0.0),
    ]
    tab = visit(write_run(tmp_path / "run", responses=responses))

    def steps():
        return [title.partition(",")[0] for title in texts(tab, ".pane .title")]

    assert steps() == ["step 1", "step 3"]
    assert texts(tab, "#first .response pre") == ["Four (4)", "no idea"]
    assert texts(tab, "#first .figures > *") == ["reward 1", "advantage +1", "reward 0", "advantage -1"]
    assert texts(tab, "#second .reward") == ["reward -0.5", "reward missing"]
    left, right = (card.bounding_box() for card in tab.locator("#first .response").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    tab.click("#first .on")
    assert steps() == ["step 2", "step 3"]
    tab.check("#paired")
    assert steps() == ["step 1", "step 2"]
    tab.uncheck("#paired")
    for kind, step in {"flat": "step 2", "varied": "step 1", "missing": "step 3", "cut": "step 1"}.items():
        tab.select_option("#filter", kind)
        assert steps()[0] == step
    tab.select_option("#filter", "all")
    tab.fill("#search", "four (")
    assert (steps(), texts(tab, "#first mark")) == (["step 1"] * 2, ["Four ("])
    tab.fill("#search", "plums")
    assert steps() == ["No group matches."] * 2 and not texts(tab, ".response")


def test_an_evaluation_opens_on_its_baseline_and_the_same_prompt(visit, evaluated):
    tab = visit(evaluated)
    tab.click("#first .on")
    assert [one.input_value() for one in tab.locator(".pane select").all()] == ["evaluated: baseline", "evaluated"]
    assert texts(tab, ".prompt") == ["user: Question 1?"] * 2


def test_text_stays_text(visit, tmp_path):
    row = {"step": 1, "step_time": 2, "time/rollout": 1, "time/rollout/<b>x": 1, MARKUP: 1}
    responses = [response(1, MARKUP, MARKUP, 1, rewards={MARKUP: 1, "other": 0})]
    tab = visit(write_run(tmp_path / "<i>run", [row], responses, model=MARKUP))
    assert texts(tab, "#first pre") == [MARKUP] * 2 and MARKUP in texts(tab, "figcaption")
    assert texts(tab, "h1") == ["<i>run"] and MARKUP in texts(tab, "#settings td")
    assert "rollout/<b>x" in texts(drawn(tab.locator("#time .chart")), ".legendtext")
    tab.fill("#search", "<img")
    assert texts(tab, "#first pre") == [MARKUP] * 2
    assert tab.evaluate("[window.ran, document.images.length]") == [None, 0]
