"""A gateway that sizes a prompt's prefill pieces only once, when its prefill begins.

No flag offers that policy, so `pieces` runs its baseline as
`python -m bench.scheduler.once MODEL PLANNER WORKER...`.
"""

import sys

from evener.logs import configure_logs
from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from evener_cli.processes.lifetime import announce, run_until_signalled
from gateway.server import open_gateway
from gateway.settings import Settings
from testbed.scenarios import once_per_prompt

CHUNK = 256
_SPLIT = 12
_KV_TOKENS = 6144
_OPTIONS = PlanOptions(
    devices=("gpu0", "gpu1"),
    split=(_SPLIT,),
    chunk=CHUNK,
    context=_KV_TOKENS,
    kv_tokens=_KV_TOKENS,
    park_gib=0,
)
# These give `evener serve` the same plan.
FLAGS = (
    *("--devices", "gpu0,gpu1", "--layer-split", _SPLIT, "--chunk", CHUNK),
    *("--context", _KV_TOKENS, "--kv-tokens", _KV_TOKENS, "--park-gib", 0),
)


async def _main(model: str, planner: str, *workers: str) -> None:
    """Serve with a policy that sizes a prompt's prefill pieces once, given the peers' addresses."""
    peers = Address.parse(planner), tuple(map(Address.parse, workers))
    any_port = Address("127.0.0.1", 0)
    settings = Settings(model, *peers, "q4_k", _OPTIONS, once_per_prompt())
    async with open_gateway(settings, any_port, any_port) as gateway:
        announce("gateway", gateway.rest)
        await gateway.running


if __name__ == "__main__":
    configure_logs("gateway", "warning")
    run_until_signalled(_main(*sys.argv[1:]))
