"""The dashboard in headless Chromium, on a gateway with a key and two emulated cards."""

import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.api.conftest import KEY
from tests.support.servers import EVENER, Served, free_port, running, serve, services, wait_for
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b>bold"
CARDS = [  # the second lends some of its cache to a chunk, and waits for those experts
    ("worker", "--threads", 1, "--memory-gib", gib, "--emulate-link-gbps", gbps)
    for gib, gbps in [(0.01, 1), (0.00315, 0.002)]
]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    model = shutil.copytree(tiny().path, tmp_path_factory.mktemp("named") / MARKUP)
    sizes = "--quantize", "none", "--slots", 2, "--context", 4096, "--chunk", 32
    flags = "--devices", "gpu0,gpu1", "--layer-split", 2, "--api-key", KEY
    with (
        services(*CARDS) as workers,
        serve(model, "--workers", ",".join(workers), *sizes, *flags) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need chromium on PATH."
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser,
    ):
        yield browser


@pytest.fixture
def blank(browser):
    with browser.new_context(http_credentials={"username": "anyone", "password": KEY}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        yield page
        assert not faults


@pytest.fixture
def page(blank, served):
    """The dashboard. It may ask nothing of another origin, and log nothing but a refusal."""
    logged, requested = [], []
    blank.on("console", lambda message: logged.append(message.text))
    blank.on("request", lambda request: requested.append(request.url))
    blank.goto(served.url)
    expect(blank.locator("#state")).to_have_text("Serving")
    yield blank
    assert not [line for line in logged if "status of 400" not in line]
    assert not [url for url in requested if not url.startswith(f"{served.url}/")]


def chat(page, text, **parameters):
    """Send `text`. The parameters stand in for the sense that a random model lacks."""

    def amend(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | parameters))

    page.route("**/v1/chat/completions", amend, times=1)
    send(page, text)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def short_chat(page, text):
    chat(page, text, max_tokens=12, ignore_eos=True)
    expect(page.locator(".assistant").last).to_contain_text("then 12 at")


def slots(served):
    status = httpx.get(f"{served.url}/v1/status", headers={"x-api-key": KEY}).json()
    return status["slots"]


def test_a_chat_fills_the_timeline_and_the_figures(page):
    short_chat(page, "0123456789" * 15)
    for lane in range(2):
        numbers = page.locator(".lane").nth(lane).locator(".chunk:not(.open) > span")
        expect(numbers).to_have_text(["1", "2", "3", "4", "5", "6"])
        expect(page.locator(".lane").nth(lane).locator(".decodes > i").last).to_be_visible()
    first, second = (
        page.locator(f'.chunk[data-lane="{lane}"]').last.bounding_box()["x"] for lane in range(2)
    )
    assert first < second
    expect(page.locator('.chunk[data-lane="1"] .link').first).to_be_attached()
    expect(page.locator("#lanes .badge")).to_have_text(["emulated"] * 2)
    expect(page.locator("#figures b")).to_have_text([re.compile(r"^\d")] * 4)

    short_chat(page, "And then?")
    expect(page.locator(".assistant").last).to_contain_text(re.compile(r"\(1\d\d reused\)"))


def test_the_keyboard_follows_a_chunk_from_stage_to_stage(page):
    short_chat(page, "keyboard " * 10)
    expect(page.locator("#detail")).to_contain_text("Chunk 4 on gpu1")
    page.locator("#hold").focus()
    for key, expected in [
        ("Tab", "Chunk 4 on gpu1"),
        ("ArrowUp", "Chunk 4 on gpu0"),
        ("ArrowLeft", "Chunk 3 on gpu0"),
        ("ArrowDown", "Chunk 3 on gpu1"),
    ]:
        page.keyboard.press(key)
        expect(page.locator("#detail")).to_contain_text(expected)
    expect(page.locator(".chunk.chosen")).to_have_count(2)


def test_markup_in_a_models_name_is_shown_as_text(page):
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#model *")).to_have_count(0)


def test_markup_in_a_chat_is_shown_as_text_with_the_reasoning_apart(blank, worker, dialect):
    worker.say(dialect.reply(MARKUP, reasoning=f"Hmm {MARKUP}"))
    blank.goto(worker.url)
    send(blank, MARKUP)
    expect(blank.locator(".user")).to_have_text(MARKUP)
    expect(blank.locator(".answer")).to_have_text(MARKUP)
    expect(blank.locator(".assistant details p")).to_have_text(f"Hmm {MARKUP}")
    expect(blank.locator(".assistant details p")).to_be_visible()
    expect(blank.locator("#turns p *")).to_have_count(0)


def test_stop_ends_a_reply_and_frees_its_slot(page, served):
    chat(page, "Go on", ignore_eos=True)
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped.")
    eventually(lambda: all(slot["state"] == "free" for slot in slots(served)))
    assert max(slot["tokens"] for slot in slots(served)) < 4000


def test_a_refused_message_is_explained_and_given_back(page):
    send(page, "x" * 5000)
    expect(page.locator(".assistant .error")).to_contain_text(re.compile("4,?096"))
    expect(page.get_by_label("Message")).to_have_value("x" * 5000)


def test_another_split_is_predicted_beside_the_running_one(page):
    expect(page.locator("#ranking tbody tr").first).to_contain_text("Running")
    for split, expected in [
        ("3", "gpu0 0\N{EN DASH}2gpu1 3"),
        ("9", "past the model's last layer"),
        ("auto", "Running"),
    ]:
        page.get_by_label("Predict a split").fill(split)
        page.get_by_role("button", name="Predict").click()
        expect(page.locator("#prediction")).to_contain_text(expected)


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 320, "height": 640})
    short_chat(page, "w" * 120)
    expect(page.locator("#detail")).to_contain_text("Chunk 5")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_page_works_under_a_proxys_prefix(blank, served):
    def proxy(route):
        _, prefix, path = route.request.url.partition("/llm/")
        assert prefix
        route.fulfill(response=route.fetch(url=f"{served.url}/{path}"))

    blank.route("**/*", proxy)
    blank.goto(f"{served.url}/llm/")
    expect(blank.locator("#ranking")).to_contain_text("Running")
    blank.unroute_all(behavior="ignoreErrors")


def test_the_page_follows_a_gateway_through_waiting_serving_loss_and_exit(blank, tiny):
    address, worker = (f"127.0.0.1:{free_port()}" for _ in range(2))
    state, trouble = blank.locator("#state"), blank.locator("#trouble")
    with services(("planner",)) as (planner,):
        peers = "--planner", planner, "--workers", worker, "--quantize", "none"
        with running(*EVENER, "gateway", tiny().path, "--listen", address, *peers) as gateway:
            wait_for(Served(gateway, f"http://{address}"), "/health")
            blank.goto(f"http://{address}")
            for _ in range(2):
                expect(trouble).to_contain_text(worker)
                expect(state).to_have_text("Not ready")
                with running(*EVENER, "worker", "--listen", worker, "--threads", 1) as process:
                    expect(state).to_have_text("Serving")
                    expect(trouble).to_be_empty()
                    expect(blank.locator("#lanes")).to_contain_text("Nothing has run yet")
                    short_chat(blank, "Hello")
                    expect(blank.locator(".chunk").first).to_be_visible()
                    process.kill()
        expect(state).to_have_text("No contact")
        expect(blank.locator(".chunk").first).to_be_visible()
