import json
import re

import pytest
from playwright.sync_api import expect

from testbed.browser import chromium
from testbed.documented import ROOT, documented, exported
from testbed.fakes.dialects import QWEN_JSON
from testbed.servers import Served, free_port, running, wait_for

pytestmark = pytest.mark.apps

OPEN_WEBUI = ROOT / ".build/apps/open-webui/bin/open-webui"
OFFLINE = {
    "OFFLINE_MODE": "true",  # no downloads and no check for updates
    "ENABLE_OTEL": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "ENABLE_OLLAMA_API": "false",
    "RAG_EMBEDDING_ENGINE": "openai",  # so that it loads no model of its own
}


@pytest.fixture
def url(worker, environment, tmp_path):
    environment |= exported(documented("Open WebUI", worker.url)) | OFFLINE
    environment |= {"DATA_DIR": str(tmp_path / "data"), "WEBUI_SECRET_KEY": "s" * 32}
    environment |= {"WEBUI_AUTH": "false", "GLOBAL_LOG_LEVEL": "WARNING"}
    port = free_port()
    command = OPEN_WEBUI, "serve", "--host", "127.0.0.1", "--port", port
    with running(*command, environment=environment) as process:
        served = Served(process, f"http://127.0.0.1:{port}")
        wait_for(served, "/health")
        yield served.url


def test_open_webui_holds_a_two_turn_chat_and_gives_it_a_title(url, worker):
    worker.cues = {
        "Generate a concise title": json.dumps({"title": "Swiss Cities"}),
        "broad tags": json.dumps({"tags": ["Travel"]}),
        "follow_ups": json.dumps({"follow_ups": ["How big is Basel?"]}),
        # The second turn must hold the first.
        "It is Bern.<|end|><|role|>user\nAnd the largest?": "That is Zürich.",
    }
    worker.say(QWEN_JSON.reply("It is Bern.", reasoning="A federal city."))
    with chromium() as browser:
        page, elsewhere = browser.new_page(), []
        replies = page.locator(".chat-assistant")

        def ask(question, answer):
            page.locator("#chat-input").fill(question)
            page.locator("#send-message-button").click()
            expect(replies.last).to_contain_text(answer)
            expect(page.get_by_text("How big is Basel?")).to_be_visible()

        # A request that is caught here is never sent.
        page.route(lambda to: not to.startswith(url), lambda route: elsewhere.append(route))
        page.goto(url)
        page.get_by_role("button", name="Okay, Let's Go!").click(timeout=120_000)
        ask("What is the Swiss capital?", "It is Bern.")
        expect(page).to_have_title(re.compile("^Swiss Cities"))
        ask("And the largest?", "That is Zürich.")
        page.reload()
        expect(replies).to_contain_text(["It is Bern.", "That is Zürich."])
        replies.first.get_by_text("Thought").click()
        expect(page.get_by_text("A federal city.")).to_be_visible()
    assert not elsewhere
