import re
from collections import defaultdict
from pathlib import Path

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.waiting import eventually


def scrape(http):
    """Each sample by its name and its label values, in the order of the labels' names."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return defaultdict(
        float, {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for s in samples}
    )


def scrape_when_idle(http):
    eventually(lambda: scrape(http)["evener_slots", "free"] == 2)
    return scrape(http)


def test_metrics_count_a_requests_tokens_on_every_stage(http):
    body = {"prompt": [201] * 100, "max_tokens": 5, "ignore_eos": True}
    http.post("/v1/completions", json=body | {"prompt": [201] * 30})
    before = scrape_when_idle(http)
    usage = http.post("/v1/completions", json=body).json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached >= 30
    expected = {
        ("evener_requests_total", "finished"): 1,
        ("evener_prompt_tokens_total",): 100,
        ("evener_cached_tokens_total",): cached,
        ("evener_completion_tokens_total",): 5,
        ("evener_time_to_first_token_seconds_count",): 1,
        ("evener_time_per_output_token_seconds_count",): 1,
        ("evener_stage_tokens_total", "cpu0", "prompt"): 99 - cached,
        ("evener_stage_tokens_total", "cpu1", "prompt"): 99 - cached,
        ("evener_stage_tokens_total", "cpu1", "decode"): 5,
    }
    after = scrape_when_idle(http)
    assert {key: after[key] - before[key] for key in expected} == expected
    assert after["evener_ready",] == 1


def test_a_client_that_leaves_is_counted_as_cancelled(http):
    key = "evener_requests_total", "cancelled"
    before = scrape_when_idle(http)[key]
    body = {"prompt": "a", "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body):
        eventually(lambda: scrape(http)["evener_slots", "decoding"] == 1)
    assert scrape_when_idle(http)[key] == before + 1


def test_the_manual_lists_exactly_the_metrics_that_are_served(http):
    page = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    served = re.findall(r"^# TYPE (\w+)", http.get("/metrics").text, re.M)
    assert set(served) == set(re.findall(r"`(evener_\w+)`", page))


@pytest.mark.parametrize("path", ["/health", "/ready", "/v1/status", "/v1/plan"])
def test_an_answer_fits_its_openapi_schema(http, path):
    document = http.get("/openapi.json").json()
    content = document["paths"][path]["get"]["responses"]["200"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    jsonschema.validate(http.get(path).json(), schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({})


def test_the_dashboards_files_are_served_and_no_others(http):
    page = http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for path in re.findall(r'"(dashboard/.+?)"', page.text):
        assert http.get(path).status_code == 200
    for name in "missing.js", "..%2Fengine.py", "%00":
        assert http.get(f"/dashboard/{name}").status_code == 404


def test_a_plan_request_that_is_not_text_is_refused(http):
    headers = {"Content-Type": "application/json"}
    answer = http.post("/v1/plan", content=r'{"devices": "\ud800"}', headers=headers)
    assert answer.status_code == 400
    assert "surrogate" in answer.json()["error"]["message"]
