"""The page in real Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.evaluation.commands import write_rows
from tests.report.pages import Page, response, write_run
from tests.report.test_episodes import write_agent_run
from tests.report.test_pictures import write_image_run

pytestmark = pytest.mark.slow

OFF_THE_NETWORK = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror=ran=1><b>{{ 1 }} &amp; <!-- $&"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH; on Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFF_THE_NETWORK.split())


@pytest.fixture
def device():
    """A desktop, unless a test asks for another."""
    return {}


@pytest.fixture
def visit(browser, device, tmp_path):
    """Fails a test whose page logs an error or asks for anything but itself."""
    tab, faults, path = browser.new_page(offline=True, **device), [], tmp_path / "page.html"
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


def test_rewards_that_differ_read_differently(visit, tmp_path):
    groups = {1: [1004, 1000], 2: [0.99996, 1 / 3, 1]}
    responses = [response(step, "Q", "x", reward) for step, rewards in groups.items() for reward in rewards]
    tab = visit(write_run(tmp_path / "run", responses=responses))
    assert texts(tab, "#first .reward") == ["reward 1004", "reward 1000"]
    assert texts(tab, "#second .reward") == ["reward 1", "reward 0.99996", "reward 0.33333"]


def test_after_back_the_controls_name_what_is_shown(visit, tmp_path):
    rows = [{"step": 1, "reward": 1}]
    tab = visit(*(write_run(tmp_path / name, rows, [response(1, "Q", name, 1)]) for name in ("one", "two")))
    tab.select_option("#first select", "two")
    tab.get_by_label("one").uncheck()
    tab.goto("about:blank")
    tab.go_back()
    chart = drawn(tab.locator("#curves .chart"))
    assert texts(tab, "#first .response pre") == [tab.input_value("#first select")]
    assert chart.locator(".trace").count() == tab.locator("input.run:checked").count()


def test_beside_a_baseline_the_search_and_the_filters_cover_both(visit, tmp_path):
    (folder := tmp_path / "evaluated").mkdir()
    (folder / "evaluation.json").write_text(json.dumps({"format_version": 1, "command": "eval"}))
    logs = {
        "baseline_responses": [("old", 0), ("dull", 0), ("dull", 0)],
        "responses": [("a", 1), ("new", 1), ("b", None)],
    }
    for log, answers in logs.items():
        rows = [
            {"prompt_id": place, "prompt": f"Q{place}", "completion": text, "reward": reward}
            for place, (text, reward) in enumerate(answers)
        ]
        write_rows(folder / f"{log}.jsonl", rows)
    tab = visit(folder)
    assert not tab.locator("#first .go").is_visible()
    for sought, shown in {"new": ["dull", "new"], "old": ["old", "a"], "neither": [], "": ["old", "a"]}.items():
        tab.fill("#search", sought)
        assert texts(tab, ".response pre") == shown
    tab.select_option("#filter", "missing")
    assert texts(tab, ".response pre") == ["dull", "b"]


def test_a_pane_goes_to_a_step_or_says_that_it_has_only_the_nearest(visit, tmp_path):
    responses = [response(step, prompt, "x", 1) for step in (1, 10, 20, 30) for prompt in "AB"]
    tab = visit(write_run(tmp_path / "run", responses=responses))
    tab.locator("#first").get_by_label("Go to step").fill("20")
    tab.locator("#second").get_by_label("Go to step").fill("12")
    assert texts(tab, ".pane .title") == ["step 20, prompt 0", "step 10, prompt 0"]
    assert texts(tab, ".place") == ["5 of 8", "3 of 8 · there is no group of step 12 here, and this is the nearest"]
    tab.click("#second .on")
    assert texts(tab, "#second .place") == ["4 of 8"]


@pytest.mark.parametrize("device", [PHONE])
def test_on_a_phone_a_finger_on_a_chart_scrolls_the_page(visit, tmp_path):
    rows = [{"step": step, "reward": step, "loss": 1, "entropy": 1, "kl": 1, "grad_norm": 1} for step in (1, 2)]
    tab = visit(write_run(tmp_path / "run", rows))
    box = drawn(tab.locator("#curves .chart").first).bounding_box()
    start = tab.evaluate("scrollY")
    screen = tab.context.new_cdp_session(tab)
    for kind, rise in [("touchStart", 0), *(("touchMove", rise) for rise in range(20, 220, 20))]:
        finger = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2 - rise}
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.wait_for_function("start => scrollY > start + 100", arg=start)


@pytest.mark.parametrize("device", [PHONE])
def test_on_a_phone_every_table_fits_and_text_has_room(visit, trained, evaluated, ranked):
    tab = visit(trained, evaluated, ranked)
    for summary in tab.locator("#settings details:not([open]) summary").element_handles():
        summary.click()
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert tab.eval_on_selector_all(".table", "all => all.filter(one => one.scrollWidth > one.clientWidth).length") == 0
    widths = tab.eval_on_selector_all("#results td, #settings td", "all => all.map(one => one.clientWidth)")
    assert min(filter(None, widths)) > 300
    worse = tab.locator("td", has_text="7 <b>bad")
    assert worse.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Worse: "'


def test_a_group_shows_its_pictures_and_is_paired_by_them(visit, tmp_path):
    folder, digests = write_image_run(tmp_path / "run", [40, 200, 40, 90])
    (folder / f"thumbnails/{digests[3]}.jpg").unlink()
    tab = visit(folder)
    tab.wait_for_selector("#first .pictures img")
    assert tab.locator("#first .pictures img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 256
    assert texts(tab, "#second .pictures") == ["Image 1 is not in this page."]
    tab.check("#paired")
    assert texts(tab, ".response pre") == ["at 1", "at 3"]


def test_an_agents_episodes_show_their_own_prompts_and_pictures(visit, tmp_path):
    tab = visit(write_agent_run(tmp_path / "run")[0])
    tab.wait_for_selector("#first .response img")
    assert texts(tab, "#first .response .prompt") == ["user: [image] Drawn <b>", "user: [image] The row"]
    assert [tab.locator(f"#{pane} .response img").count() for pane in ("first", "second")] == [3, 2]
    assert texts(tab, "#first .response > .quiet") == ["5 tokens · 2 branches", "1 token"]
    tab.fill("#search", "drawn")
    assert texts(tab, "#first mark") == ["Drawn"]


def test_a_response_of_a_run_with_no_rewards_does_not_miss_one(visit, tmp_path):
    responses = [response(1, "Distilled", "a", None, rewards={}, advantage=0.0)]
    responses.append(response(2, "Failed", "b", None, rewards={"judge": None}))
    tab = visit(write_run(tmp_path / "run", responses=responses))
    assert texts(tab, "#first .figures") == [""]
    tab.select_option("#filter", "missing")
    assert texts(tab, "#first .prompt") == ["Failed"]
    assert texts(tab, "#first .figures") == ["reward missing"]
