"""The dashboard in headless Chromium, on gateways with a key: two emulated cards, or a script."""

import contextlib
import json
import re
import shutil
import signal

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from testbed.browser import chromium
from testbed.fakes.scripted import scripted_gateway
from testbed.servers import EVENER, Served, free_port, running, serve, services, wait_for
from testbed.waiting import eventually
from tests.gateway.api.conftest import KEY
from tests.gateway.api.test_images import picture

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b>bold"
CARDS = [  # the second lends some of its cache to a chunk, and waits for those experts
    ("worker", "--threads", 1, "--memory-gib", gib, "--emulate-link-gbps", gbps)
    for gib, gbps in [(0.01, 1), (0.00315, 0.002)]
]
HI = [{"role": "user", "content": "Hi"}]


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
    with chromium() as browser:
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


@pytest.fixture
def scripted(blank, worker):
    """The dashboard of the gateway that `worker` answers for."""
    blank.goto(worker.url)
    expect(blank.locator("#state")).to_have_text("Serving")
    return blank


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


def test_markup_in_a_chat_is_shown_as_text_with_the_reasoning_apart(scripted, worker, dialect):
    worker.say(dialect.reply(MARKUP, reasoning=f"Hmm {MARKUP}"))
    send(scripted, MARKUP)
    expect(scripted.locator(".user")).to_have_text(MARKUP)
    expect(scripted.locator(".answer")).to_have_text(MARKUP)
    expect(scripted.locator(".assistant details p")).to_have_text(f"Hmm {MARKUP}")
    expect(scripted.locator(".assistant details p")).to_be_visible()
    expect(scripted.locator("#turns p *")).to_have_count(0)


def test_markdown_is_rendered_and_code_keeps_its_lines_in_a_chat_that_widens(
    scripted, worker, dialect
):
    code = f"def f(x):\n    return {' + '.join('x' * 20)}\n"
    reply = f"Use **this** `f`:\n\n```python\n{code}```\n\n3. one\n4. two\n\n|a|b|\n|-|-:|\n|1|2|"
    worker.say(dialect.reply(reply))
    send(scripted, "A function, please")
    answer = scripted.locator(".answer")
    expect(answer.locator("td")).to_have_text(["1", "2"])
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    expect(answer.locator("p strong, p code")).to_have_text(["this", "f"])
    expect(answer.locator('ol[start="3"] li')).to_have_text(["one", "two"])
    block = answer.locator("pre")
    assert block.text_content() == code
    expect(block).to_have_css("white-space", "pre")
    expect(block.locator("code")).to_have_css("font-family", re.compile("monospace"))
    is_clipped = "node => node.scrollWidth > node.clientWidth"
    assert block.evaluate(is_clipped)
    scripted.get_by_role("button", name="Widen").click()
    assert not block.evaluate(is_clipped)

    expect(scripted.locator("#send")).to_have_text("Send")
    with scripted.expect_request("**/v1/chat/completions") as sent:
        send(scripted, "Thanks")
    assert sent.value.post_data_json["messages"][1]["content"] == reply


def test_a_reply_full_of_html_stays_text_and_fetches_nothing(scripted, worker, dialect):
    target = f"{worker.url}/fetched"
    lines = [
        f'<script src="{target}"></script>',
        f'<img src="{target}" onerror="alert(1)"> <iframe src="{target}"></iframe>',
        f'<style>@import "{target}";</style><link rel="stylesheet" href="{target}">',
        f"![image]({target}) [link](javascript:alert(1)) <{target}> ![other][1]",
        f"[1]: {target}",
    ]
    requested = []
    scripted.on("request", lambda request: requested.append(request.url))
    worker.say(dialect.reply("\n\n".join(lines)))
    send(scripted, "Show me some HTML")
    expect(scripted.locator(".answer > p")).to_have_text(lines)
    expect(scripted.locator(".answer > p *")).to_have_count(0)
    assert target not in requested


def test_stop_ends_a_reply_and_frees_its_slot(page, served):
    chat(page, "Go on", ignore_eos=True)
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped.")
    eventually(lambda: all(slot["state"] == "free" for slot in slots(served)))
    assert max(slot["tokens"] for slot in slots(served)) < 4000


def test_a_refused_message_is_explained_and_given_back(page):
    send(page, "x" * 5000)
    expect(page.locator("#turns .error")).to_contain_text(re.compile("4,?096"))
    expect(page.get_by_label("Message")).to_have_value("x" * 5000)


def test_a_double_click_sends_once_and_a_message_stopped_early_is_given_back(scripted, worker):
    box, button = scripted.get_by_label("Message"), scripted.locator("#send")
    worker.may_go.clear()
    box.fill("One")
    button.dblclick()
    expect(scripted.locator(".assistant")).to_contain_text("Prefilling")
    worker.may_go.set()
    expect(scripted.locator(".assistant")).to_contain_text("tok/s")

    worker.may_go.clear()
    send(scripted, "Two")
    box.fill("Typed meanwhile")
    button.dblclick()
    expect(box).to_have_value("Two\nTyped meanwhile")
    worker.may_go.set()
    with scripted.expect_request("**/v1/chat/completions") as sent:
        send(scripted, "Three")
    expect(scripted.locator(".user, .answer")).to_have_text(["One", "Hi.", "Three", "Hi."])
    messages = sent.value.post_data_json["messages"]
    assert [message["content"] for message in messages] == ["One", "Hi.", "Three"]


def test_a_wait_for_a_slot_is_shown_and_timed_apart(scripted, worker, client):
    worker.may_go.clear()
    with contextlib.ExitStack() as others:
        for text in "One", "Two", "Three":  # equal prompts would wait for one prefill, in no slot
            asked = [{"role": "user", "content": text}]
            stream = client.chat.completions.create(model="", messages=asked, stream=True)
            others.enter_context(stream)
        send(scripted, "Me too")
        expect(scripted.locator(".assistant")).to_contain_text("Queued behind 1 other request")
        scripted.wait_for_timeout(1000)
        worker.may_go.set()
        timed = r"Queued for [\d.]+ s; \d+ tokens.* in [\d.]+ ms, then"
        expect(scripted.locator(".assistant")).to_contain_text(re.compile(timed))
    expect(scripted.locator(".assistant")).not_to_contain_text("Cut off")


def test_a_reply_that_the_context_cuts_is_marked(scripted, worker):
    worker.say("On and on. " * 20)
    send(scripted, "x" * 4000)
    expect(scripted.locator(".assistant")).to_contain_text("Cut off")


def test_work_missed_by_a_hidden_tab_is_marked_and_a_slow_status_loses_none(
    scripted, worker, client
):
    def prefill(times):
        for index in range(times):
            client.completions.create(model="", prompt=f"{index} of {times}", max_tokens=1)

    def hide(is_hidden):
        script = "value => Object.defineProperty(document, 'hidden', {value, configurable: true})"
        scripted.evaluate(script, is_hidden)

    chunks, gaps, held = scripted.locator(".chunk"), scripted.locator(".prefills .unseen"), []
    scripted.get_by_label("Time shown").select_option("10 minutes")
    known, known_gaps = chunks.count(), gaps.count()
    prefill(10)
    expect(chunks).to_have_count(known + 10)
    expect(gaps).to_have_count(known_gaps)
    hide(True)
    prefill(40)  # a status holds 32
    scripted.route("**/v1/status", lambda route: held.append(route), times=1)
    hide(False)
    expect(scripted.locator("#state")).to_have_text("Waiting")
    held[0].fulfill(json=httpx.get(held[0].request.url, headers={"x-api-key": KEY}).json())
    expect(gaps).to_have_count(known_gaps + 1)
    assert chunks.count() >= known + 10 + 32


def test_a_prefill_stays_in_view_through_a_long_reply_and_shows_its_age(blank, worker, http):
    """The gateway's own status, with an invented clock: two chunks, and then minutes of decode."""
    http.post("/v1/completions", json={"prompt": "x" * 2100, "cache_prompt": False})
    status = http.get("/v1/status").json()
    (stage,) = status["stages"]
    real = stage["chunks"][-1] | {"tokens": 1024}
    stage["chunks"] = [
        real | {"step_id": n, "position": 1024 * n, "compute_ms": 1000, "finished_s": n + 2}
        for n in range(2)
    ]

    def decode_until(now_s):
        span = {"steps": 10, "sampled_tokens": 10, "compute_ms": 900}
        starts = range(3, now_s)[-32:]
        stage["decode_spans"] = [span | {"started_s": s, "finished_s": s + 1} for s in starts]
        status["now_s"] = now_s

    decode_until(4)
    blank.route("**/v1/status", lambda route: route.fulfill(json=status))
    blank.goto(worker.url)
    prefill, decode = (blank.locator("#figures > div").nth(index) for index in range(2))
    expect(prefill).to_contain_text("Prefill of 2,048 tokens1,024 tok/s")
    expect(prefill).not_to_contain_text("ago")

    decode_until(200)
    expect(blank.locator("#lanes")).to_contain_text("Decode goes on to 199 s")
    expect(blank.locator(".chunk > span")).to_have_text(["1", "2"])
    expect(blank.locator(".chunk > span").first).to_be_visible()
    short = {"step_id": 2, "request_id": "short", "position": 0, "tokens": 9, "finished_s": 200}
    stage["chunks"].append(real | short)
    expect(blank.locator("#detail")).to_contain_text("request short")
    expect(prefill).to_contain_text("Prefill of 2,048 tokens1,024 tok/s 3 min ago")
    expect(decode).not_to_contain_text("ago")

    one_token = {"started_s": 259, "finished_s": 260, "steps": 1, "sampled_tokens": 1}
    stage["decode_spans"] = [one_token | {"compute_ms": 1000}]
    status["now_s"] = 260
    expect(decode).to_contain_text("10.0 tok/s 1 min ago")


def predict(page, split):
    page.get_by_label("Predict a split").fill(str(split))
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#prediction")).not_to_have_text(re.compile("^(Planning…)?$"))


def apply(page, split):
    """Move to `split` with the keyboard."""
    predict(page, split)
    page.get_by_role("button", name="Apply").press("Enter")
    expect(page.locator("#outcome")).to_contain_text(re.compile(f"Moved to gpu0 .*, gpu1 {split}"))
    expect(page.locator("#ranking tbody tr")).to_have_text([re.compile(f"Running.*gpu1 {split}")])


def test_another_split_is_predicted_beside_one_current_figure_for_the_running_one(page):
    short_chat(page, "timings " * 40)
    with page.expect_response(lambda r: "chunk" in (r.request.post_data or "")) as repriced:
        predict(page, 3)
    rows = page.locator("#plans tbody tr")
    expect(rows).to_have_text([re.compile("^1gpu0 0\N{EN DASH}2gpu1 3"), re.compile("^Running")])
    shown = rows.last.locator("td").nth(4).inner_text().replace(",", "")
    assert float(shown) == pytest.approx(repriced.value.json()["plans"][0]["decode_tps"], abs=0.51)


@pytest.mark.parametrize("split", ["0-1", "0\N{EN DASH}1, 2\N{EN DASH}3", "1,2"])
def test_a_split_written_another_way_gets_a_hint_from_the_running_plan(page, split):
    predict(page, split)
    expect(page.locator("#prediction")).to_contain_text("0\N{EN DASH}1 and 2\N{EN DASH}3, is 2.")


def test_a_split_past_the_model_is_refused(page):
    predict(page, 9)
    expect(page.locator("#prediction")).to_contain_text("past the model's last layer")


def test_after_a_move_to_a_slower_split_the_faster_one_is_offered(page):
    apply(page, 1)
    expect(page.locator("#outcome")).to_be_focused()
    predict(page, "")
    expect(page.locator("#plans")).not_to_contain_text("No alternative")
    first = page.locator("#ranking tbody tr").first
    expect(first).to_contain_text(re.compile(r"\+[1-9]\d*%.*Apply"))
    apply(page, 2)


def test_a_move_past_a_frozen_worker_fails_and_the_page_goes_on_saying_so(blank, tiny):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    workers = [(*EVENER, "worker", "--listen", at, "--threads", 1) for at in addresses]
    flags = "--workers", ",".join(addresses), "--quantize", "none", "--layer-split", 2
    with running(*workers[0]), running(*workers[1]) as last, serve(tiny().path, *flags) as server:
        blank.goto(server.url)
        predict(blank, 1)
        last.send_signal(signal.SIGSTOP)
        try:
            blank.get_by_role("button", name="Apply").click()
            expect(blank.locator("#outcome .error")).to_contain_text("The move failed.")
            expect(blank.locator("#ranking .split > span")).to_have_count(1)  # a new pipeline
        finally:
            last.kill()
        expect(blank.locator("#outcome")).to_contain_text("The move failed.")
        expect(blank.locator("#outcome")).not_to_contain_text("serves on")


def test_advice_comes_with_a_button_that_leads_to_the_better_plan(page):
    def advise(route):
        route.fulfill(json=route.fetch().json() | {"advice": "Another split is faster."})

    def offer(route):
        ranking = route.fetch().json()
        if route.request.post_data_json == {"layer_split": "auto"}:
            ranking["plans"] = [ranking["plans"][0] | {"chunk": 777}]
            ranking |= {"advice": ["Try this."], "warnings": ["Mind that."]}
        route.fulfill(json=ranking)

    # This small model earns no advice of its own.
    expect(page.locator("#advice")).to_be_hidden()
    page.route("**/v1/status", advise)
    page.route("**/v1/plan", offer)
    page.locator("#advice").get_by_role("button").press("Enter")
    expect(page.get_by_role("button", name="Apply")).to_be_focused()
    expect(page.locator("#ranking tbody tr").first).to_contain_text("777")
    expect(page.locator("#ranking")).to_contain_text("Warning: Mind that.Tip: Try this.")
    page.unroute_all(behavior="ignoreErrors")


def test_a_planner_that_is_down_is_named_in_plain_words(blank, tiny):
    address = f"127.0.0.1:{free_port()}"
    with (
        running(*EVENER, "planner", "--listen", address) as planner,
        serve(tiny().path, "--planner", address, "--quantize", "none", "--context", 512) as server,
    ):
        blank.goto(server.url)
        predict(blank, "")
        expect(blank.locator("#prediction")).to_contain_text("No alternative")
        planner.kill()
        planner.wait()
        predict(blank, "")
        expect(blank.locator("#prediction")).to_have_text(
            f"The planner at {address} cannot be reached. The gateway's log says why."
        )


def test_cache_hits_and_link_waits_are_shown_as_the_status_reports_them(page, served):
    short_chat(page, "hits and waits " * 10)
    stage = httpx.get(f"{served.url}/v1/status", headers={"x-api-key": KEY}).json()["stages"][1]
    cells = page.locator("#stage-table tbody tr").last.locator("td")
    expect(cells.nth(4)).to_contain_text(re.compile(f"^{stage['decode_hit_rate']:.0%}plan"))
    expect(cells.nth(5)).to_contain_text(re.compile(r"^[1-9]\d*%at 0.002 GB/s"))
    expect(page.locator("#figures > div").nth(2)).to_contain_text(re.compile(r"decode[1-9]\d*%"))
    waits = page.locator('.chunk[data-lane="1"] .link')
    assert any(wait.bounding_box()["width"] > 0 for wait in waits.all())


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 320, "height": 640})
    short_chat(page, "w" * 120)
    expect(page.locator("#detail")).to_contain_text("Chunk 5")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_no_heading_runs_into_the_next_at_any_width(page):
    overflowing = """() => [...document.querySelectorAll("html, section, th, td, dd")]
        .filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.innerText)"""
    predict(page, 3)  # for a row with a button
    for width in 320, 719, 720, 730, 740, 768, 900, 1199, 1200:
        page.set_viewport_size({"width": width, "height": 800})
        assert not page.evaluate(overflowing), width


def test_an_outage_is_in_view_on_a_phone_scrolled_to_the_chat(scripted):
    scripted.set_viewport_size({"width": 360, "height": 500})
    scripted.get_by_label("Message").scroll_into_view_if_needed()
    scripted.route("**/v1/status", lambda route: route.abort())
    expect(scripted.locator("#trouble")).to_contain_text("does not answer")
    expect(scripted.locator("#trouble")).to_be_in_viewport(ratio=1)
    expect(scripted.locator("#state")).not_to_be_in_viewport()


class SignInBox:
    """Stands where a user would, at each sign-in box that the browser opens."""

    def __init__(self, page):
        self.opened = []
        self._page, self._session = page, page.context.new_cdp_session(page)
        self._session.on("Fetch.requestPaused", self._pass)
        self._session.on("Fetch.authRequired", lambda box: self.opened.append(box["requestId"]))
        self._session.send("Fetch.enable", {"handleAuthRequests": True})

    def _pass(self, request):
        self._session.send("Fetch.continueRequest", {"requestId": request["requestId"]})

    def answer(self, number, key):
        """Wait for the box of that number. A key of None closes it."""
        eventually(lambda: self._page.wait_for_timeout(1) or len(self.opened) >= number)
        given = {"response": "ProvideCredentials", "username": "anyone", "password": key}
        answer = given if key else {"response": "CancelAuth"}
        box = {"requestId": self.opened[number - 1], "authChallengeResponse": answer}
        self._session.send("Fetch.continueWithAuth", box)


def test_a_key_changed_under_the_open_page_is_asked_for_once(browser, dialect, tmp_path):
    address, model = Address("127.0.0.1", free_port()), dialect.write(tmp_path / "model")
    with start_blocking_portal() as portal, browser.new_context() as context:

        def gateway(key):
            settings = {"listen": address, "clients": Credentials(key)}
            started = scripted_gateway(model, dialect.tokenizer(), **settings)
            return portal.wrap_async_context_manager(started)

        page = context.new_page()
        state, box = page.locator("#state"), SignInBox(page)
        with gateway("old") as worker:
            page.evaluate("url => { setTimeout(() => location = url) }", worker.url)
            box.answer(1, "old")
            expect(state).to_have_text("Serving")
        page.get_by_label("Message").fill("A draft")
        with gateway("new"):
            expect(page.locator("#trouble")).to_contain_text("asking for its key")
            page.wait_for_timeout(4000)  # the box outlasts a second check on the gateway
            assert len(box.opened) == 2
            box.answer(2, None)
            expect(state).to_have_text("Key needed")
            page.wait_for_timeout(1500)  # and, once closed, three turns to poll
            assert len(box.opened) == 2
            page.get_by_role("button", name="Enter the key").click()
            box.answer(3, "new")
            expect(state).to_have_text("Serving")
            expect(page.get_by_label("Message")).to_have_value("A draft")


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
            wait_for(Served(gateway, f"http://{address}"), "/live")
            blank.goto(f"http://{address}")
            for words in (
                f"The worker at {worker} cannot be reached. The gateway's log says why.",
                f"Stage cpu0 is lost: its worker, at {worker}, cannot be reached.",
            ):
                expect(trouble).to_contain_text(re.compile(f"{re.escape(words)}$"))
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


def test_the_page_shows_the_models_and_sleep_and_its_chat_loads_one(blank, tiny, tmp_path):
    for name in "first", "second":
        shutil.copytree(tiny().path, tmp_path / name)
    address = f"127.0.0.1:{free_port()}"
    flags = "--port", address.partition(":")[2], "--quantize", "none", "--context", 512
    sleepy = "--models-dir", tmp_path, "--sleep-idle-seconds", 3
    with running(*EVENER, "serve", *sleepy, *flags) as process:
        wait_for(Served(process, f"http://{address}"), "/live")
        blank.goto(f"http://{address}")
        rows = blank.locator("#models tbody tr")
        expect(rows).to_contain_text(["first", "second"])
        blank.get_by_label("Model", exact=True).select_option("second")
        short_chat(blank, "Hello")
        expect(blank.locator("#state")).to_have_text("Asleep")
        expect(rows).to_contain_text(["unloaded", "sleeping"])
        expect(blank.locator("#model")).to_have_text("second")
        expect(blank.locator(".live:visible")).to_have_count(0)

        chat(blank, "Wake up", max_tokens=12, ignore_eos=True)
        expect(rows.last).to_contain_text(re.compile("second(loading|loaded)"))
        expect(blank.locator(".assistant").nth(1)).to_contain_text("then 12 at")


def test_an_attached_image_is_sent_with_each_turn_and_a_damaged_one_is_given_back(blank, seeing):
    def attach(data):
        file = {"name": "a.png", "mimeType": "image/png", "buffer": data}
        blank.locator("#image-files").set_input_files(file)
        expect(blank.locator("#attached img")).to_have_attribute("src", re.compile("^data:"))

    blank.goto(seeing.url)
    attach(picture(64)[:-30])
    send(blank, "See")
    expect(blank.locator("#turns .error")).to_contain_text("damaged")
    blank.get_by_title("Remove a.png").click()
    attach(picture(4))
    for turn, words in enumerate(("See", "Again"), 1):
        send(blank, words)
        expect(blank.locator(".answer")).to_have_text(["Hi."] * turn)
        expect(blank.locator("#send")).to_have_text("Send")
        assert "(####)See" in seeing.prompt
    assert blank.locator(".user img").evaluate("image => image.naturalWidth") == 4
