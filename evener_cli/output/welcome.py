"""`evener serve` shows this welcome once its gateway is up."""

import asyncio
import json
import shlex
import ssl
from typing import Any

import httpx
from google.protobuf.json_format import Parse
from rich.console import Console
from rich.text import Text

from evener.planning.plan import Ranking
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.convert import from_message
from evener.v1.planner_pb2 import PlanResponse
from evener_cli.output.plan_table import print_ranking
from evener_cli.output.progress_lines import ProgressLines

_QUESTION = "In one sentence, what is a mixture-of-experts model?"
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def welcome(rest: Address, grpc: Address, clients: Credentials, sample: bool) -> None:
    """Wait for the gateway, and show its plan, a sample reply if asked, and its addresses."""
    console = Console(highlight=False, markup=False)
    try:
        async with _client(_url(rest, clients), clients) as client:
            await _show_plan(client, console)
            if sample:
                await _ask_sample(client, console)
    except httpx.TransportError:
        if not clients.ca:
            return  # the gateway has ended, and that is reported
        console.print(
            "The plan is at /v1/plan. Showing it here needs a --tls-cert that --tls-ca signed."
        )
    print_addresses(rest, grpc, clients)


def print_addresses(rest: Address, grpc: Address, clients: Credentials, model: str = "") -> None:
    """Print where the server is, and a request to try, which names `model` if there is one."""
    console = Console(highlight=False, markup=False)
    url = _url(rest, clients)
    named = {"model": model} if model else {}
    body = json.dumps({**named, "messages": [{"role": "user", "content": "Hello"}]})
    key = ' -H "Authorization: Bearer $EVENER_API_KEY"' if clients.token else ""
    console.print(f"Dashboard at {url}/", soft_wrap=True)
    console.print(
        f"Serving at {url}/v1 (gRPC at {grpc}). Ctrl-C stops it. Try:", style="bold", soft_wrap=True
    )
    console.print(
        f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}",
        soft_wrap=True,
    )


def _url(rest: Address, clients: Credentials) -> str:
    """Return the base URL that reaches the server from this host, even if it binds 0.0.0.0."""
    address = Address(_LOOPBACK_FOR.get(rest.host, rest.host), rest.port)
    return f"{'https' if clients.cert else 'http'}://{address}"


def _client(url: str, clients: Credentials) -> httpx.AsyncClient:
    # The certificate goes unchecked: our own child holds this port, under a name it may not list.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    if clients.cert:
        tls.load_cert_chain(clients.cert, clients.key)
    headers = {"Host": "localhost", "x-api-key": clients.token or ""}
    return httpx.AsyncClient(
        base_url=url, headers=headers, verify=tls, timeout=None, trust_env=False
    )


async def _show_plan(client: httpx.AsyncClient, console: Console) -> None:
    """Show the gateway's progress until it has a plan, and then print its ranking."""
    activity = "Measuring the devices, planning, and loading the stages"
    with (
        console.status(activity, spinner="line") as status,
        ProgressLines(console, activity) as lines,
    ):
        lines.show()
        while not (reply := await client.get("/v1/plan")).is_success:
            # The first sentence says only that the model is loading.
            _, _, details = reply.json()["error"]["message"].partition(". ")
            lines.activity = details or activity
            status.update(Text(lines.activity))
            await asyncio.sleep(0.1)
    ranking = from_message(Parse(reply.text, PlanResponse(), ignore_unknown_fields=True), Ranking)
    print_ranking(ranking, console)
    stages = (
        f"{s.device} has layers {s.first_layer}-{s.end_layer - 1}" for s in ranking.plans[0].stages
    )
    console.print(f"Running plan 1: {', '.join(stages)}.\n", style="bold")


async def _ask_sample(client: httpx.AsyncClient, console: Console) -> None:
    """Send the model one short question, and print its answer and the measured speeds."""
    console.print(f"> {_QUESTION}", style="cyan")
    messages = [{"role": "user", "content": _QUESTION}]
    request = {"messages": messages, "temperature": 0, "max_tokens": 80}
    reply: dict[str, Any] = (await client.post("/v1/chat/completions", json=request)).json()
    if "error" in reply:
        console.print(reply["error"]["message"] + "\n", style="yellow")
        return
    timings = reply["timings"]
    prefill_tps = timings["prompt_per_second"]
    decode_tps = timings["predicted_per_second"]
    console.print(reply["choices"][0]["message"]["content"])
    console.print(
        f"Measured: {timings['prompt_n']} prompt tokens at {prefill_tps:.0f} tok/s, "
        f"then {timings['predicted_n'] - 1} at {decode_tps:.1f} tok/s.\n",
        style="dim",
    )
