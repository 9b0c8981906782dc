"""The dashboard in Chromium, `status` and /metrics, on one cluster of two stages and a standby."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from flodl_deploy.workloads.pipeline.view import show as print_pipeline
from flodl_modules.module_utils.base.proof import api_key_check, client_key

from .rig import TOKEN, Rig
from .test_openai import figures

pytestmark = pytest.mark.slow
KEY = "a-key-of-my-very-own"
MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def rig(tiny, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("dashboard"), tiny, [0, 2, 6], standbys=[1]) as rig:
        model = {"name": MARKUP, "commit": None, "signature": "s1", "dir": str(tiny)}
        rig.start_controller(model=model, seed=1, api_key_check=api_key_check(client_key(TOKEN), KEY))
        for index in range(3):
            rig.start_stage(index, max_ram=2_000_000_000 if index == 0 else None)
        rig.settled()
        rig.ask()
        yield rig


@pytest.fixture(scope="module")
def page(browser, rig):
    page, home = browser.new_page(), f"http://127.0.0.1:{rig.port}/"
    page.set_default_timeout(120_000)
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    assert "default-src 'none'" in page.goto(home).headers["content-security-policy"]
    yield page
    assert (faults, [url for url in urls if not url.startswith(home)]) == ([], [])


def node(page, host):
    return page.locator("#nodes tr").filter(has=page.locator("b", has_text=host))


def test_it_shows_each_node_with_its_layers_memory_and_times(page, rig):
    expect(page.locator("#phase")).to_have_text("serving")
    expect(page.locator("#layers span")).to_have_text(["h0 0:2", "h1 2:6"])
    expect(node(page, "h0")).to_contain_text(re.compile(r"joined.*0:2.*f32 · cpu.*\d+ MB of 2.00 GB"))
    expect(node(page, "h1")).to_contain_text(re.compile(r"MB, no cap.* ms.* ms"))
    expect(page.get_by_text("A failover is in force")).to_be_hidden()
    expect(node(page, "h2")).to_contain_text(f"standby for {rig.addrs[1]}")
    narrow, wide = (one.bounding_box()["width"] for one in page.locator("#layers span").all())
    assert wide == pytest.approx(2 * narrow, rel=0.02)


def test_the_chat_asks_for_the_key_keeps_the_conversation_and_shows_markup_as_text(page):
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    for key in ("not-the-key", KEY):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#chat-trouble")).to_have_text("" if key == KEY else "That key is wrong.")
    expect(page.locator("#turns .model p")).not_to_be_empty()
    page.evaluate("document.getElementById('stop').click()")  # unless it has just ended
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    answer = page.locator("#turns .model p").text_content()

    page.get_by_label("Message").fill("a" * 1024)
    with page.expect_request("**/completions") as asked:
        page.get_by_role("button", name="Send").click()

    assert [turn["content"] for turn in asked.value.post_data_json["messages"]] == [
        MARKUP,
        answer,
        "a" * 1024,
    ]
    expect(page.locator("#chat-trouble")).to_contain_text("Start a new chat")
    expect(page.get_by_label("Message")).to_have_value("a" * 1024)
    expect(page.locator("#turns .user")).to_have_text([MARKUP])
    expect(page.locator("h1")).to_have_text(MARKUP)
    assert page.locator("img").count() == 1
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#turns li")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-trouble")).to_contain_text("leaves no room in a context of 1024")


def test_a_double_click_sends_once_and_an_early_stop_loses_no_text(page, rig):
    box, stop = page.get_by_label("Message"), page.get_by_role("button", name="Stop")
    box.fill("Why")
    with rig.stages[0].frozen():
        page.get_by_role("button", name="Send").dblclick()
        expect(box).to_be_focused()
        page.keyboard.type("and how")
        expect(page.locator("#turns .user")).to_have_text(["Why"])
        stop.click()
        expect(box).to_have_value("Why\nand how")
    expect(box).to_be_focused()
    expect(stop).to_be_disabled()


def answer_with(page, text, *, then):
    """The next request gets this text, and `then` is done to its stream. The model's own would not wait."""
    page.evaluate(
        """([content, then]) => {
          const real = window.fetch;
          window.fetch = async (url, options) => {
            if (!url.includes("completions")) return real(url, options);
            window.fetch = real;
            return new Response(new ReadableStream({ start(stream) {
              stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify({ choices: [{ delta: { content } }] })}\\n\\n`));
              options.signal.onabort = () => stream.error(options.signal.reason);
              if (then === "close") stream.close();
            } }));
          };
        }""",  # noqa: E501
        [text, then],
    )
    page.get_by_label("Message").fill("Go on")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#turns .model p").last).to_have_text(text)


def test_an_answer_that_is_stopped_or_breaks_off_says_so(page):
    answer_with(page, "half", then="wait")
    page.get_by_role("button", name="Stop").click()
    answer_with(page, "line\n" * 80, then="close")
    expect(page.locator("#turns .model small")).to_have_text(["Stopped", "Broke off"])


def test_a_banner_moves_neither_the_box_nor_the_end_of_the_log_off_the_screen(page, rig):
    page.set_viewport_size({"width": 1280, "height": 800})
    state = {**rig.state(), "serving": False, "phase": "waiting"}
    state["error"] = {"cause": "A long cause. " * 60, "fix": ""}
    page.route("**/state.json", lambda route: route.fulfill(json=state))
    expect(page).to_have_title("lab · waiting")
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    expect(page.locator("#turns small").last).to_be_in_viewport(ratio=1)
    expect(page.locator("#chat-trouble")).to_be_visible()

    page.unroute("**/state.json")

    expect(page).to_have_title("lab · serving")
    expect(page.locator("#chat-trouble")).to_be_hidden()


def test_a_node_that_a_deploy_restarts_is_not_reported_as_lost(page, rig):
    rig.client.order("/hold")
    rig.stages[0].kill()
    state = rig.state(lambda state: not state["serving"])
    assert state["error"] is None and "lost" not in [event["kind"] for event in state["events"]]
    rig.start_stage(0, max_ram=2_000_000_000)
    rig.settled()
    rig.client.order("/release")


def test_a_failover_shows_as_it_happens(page, rig):
    rig.stages[1].kill()

    expect(page.locator("#layers span")).to_have_text(["h0 0:2", "h2 2:6"])
    expect(page.locator("#events .badge", has_text="failover")).to_have_count(1)
    expect(page.locator("#figures div", has_text="Failovers")).to_contain_text("1")
    expect(node(page, "h1")).to_contain_text("absent")
    expect(page.get_by_text("A failover is in force")).to_be_visible()
    expect(page.locator("#phase")).to_have_text("serving")


def test_the_metrics_and_the_terminal_show_the_same(rig, capsys):
    rig.ask()
    first, lost, standby = rig.addrs
    state = rig.state()
    found = figures(rig)
    assert (found["flodl_failovers_total",], found["flodl_serving",]) == (1, 1)
    assert [found["flodl_stage_state", addr, "joined"] for addr in rig.addrs] == [1, 0, 1]
    assert 0 < found["flodl_stage_memory_bytes", first] < found["flodl_stage_memory_cap_bytes", first] == 2e9
    assert found["flodl_stage_step_seconds", standby] == pytest.approx(state["stages"][1]["step_ms"] / 1000)
    assert ("flodl_stage_memory_bytes", lost) not in found

    print_pipeline(state)

    heading, _, *lines = capsys.readouterr().out.splitlines()
    assert "is serving" in heading and "failovers: 1" in heading
    kernel = re.escape(state["stages"][0]["kernel"])
    assert re.fullmatch(
        rf"{first} +h0 +active +joined +0:2 +f32 +cpu +{kernel} .* MB of 2.00 GB .* ms", lines[0]
    )
    assert any(" failover " in line and standby in line for line in lines[3:])


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, colour in (("dark", "rgb(15, 18, 24)"), ("light", "rgb(244, 245, 248)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_says_when_the_controller_is_gone(page, rig):
    rig.controller.kill()
    expect(page.locator("#phase")).to_have_text("unreachable")
    expect(page).to_have_title("lab · unreachable")
    expect(page.locator("#trouble")).to_contain_text("does not answer")
