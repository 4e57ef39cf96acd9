"""The baseline that sizes a prompt's prefill pieces once, when its prefill begins.

`python -m bench.scheduler.once MODEL PLANNER WORKER...` runs a gateway with it, in chunks of 128.
"""

import sys

from evener.logs import configure_logs
from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from evener_cli.processes.lifetime import announce, run_until_signalled
from gateway.server import open_gateway
from gateway.settings import Settings
from tests.support.scenarios import once_per_prompt


async def _main(model: str, planner: str, *workers: str) -> None:
    options = PlanOptions(chunk=128, use_all_devices=True)
    peers = Address.parse(planner), tuple(map(Address.parse, workers))
    anywhere = Address("127.0.0.1", 0)
    settings = Settings(model, *peers, "q4_k", options, once_per_prompt())
    async with open_gateway(settings, anywhere, anywhere) as gateway:
        announce("gateway", gateway.rest)
        await gateway.running


if __name__ == "__main__":
    configure_logs("gateway", "warning")
    run_until_signalled(_main(*sys.argv[1:]))
