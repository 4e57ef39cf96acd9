"""The flags that `serve` and `gateway` both take, declared once."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evener.errors import InputError
from evener.planning.plan import PlanOptions
from evener.records import check_range
from evener.rpc.address import Address
from evener_cli import flags
from evener_cli.flags import planning

if TYPE_CHECKING:
    from gateway.scheduler.scheduler import Policy


@dataclass(frozen=True, kw_only=True)
class ServingFlags:
    quantize: planning.Quantize = "q4_k"
    devices: planning.Devices = None
    layer_split: planning.LayerSplit = "auto"
    layer_split_objective: planning.Objective = planning.DEFAULTS.objective
    decode_tolerance: planning.DecodeTolerance = planning.DEFAULTS.decode_tolerance
    cost_model: planning.CostModel = planning.DEFAULTS.cost_model
    slots: planning.Slots = None
    context: planning.Context = None
    chunk: planning.Chunk = None
    kv: planning.Kv = planning.DEFAULTS.kv
    prompt_tokens: planning.PromptTokens = None
    output_tokens: planning.OutputTokens = planning.DEFAULTS.output_tokens
    pcie_frac: planning.PcieFrac = None
    rope_scaling: flags.RopeScaling = "model"
    split_piece: flags.SplitPiece = "auto"
    batch_groups: flags.BatchGroups = "auto"
    overtake_share: flags.OvertakeShare = 0.25
    max_queue: flags.MaxQueue = 64
    park_gib: flags.ParkGib = None
    spec: planning.Spec = 0
    drain_s: flags.DrainS = 30.0
    rejoin_s: flags.RejoinS = 10.0

    def __post_init__(self) -> None:
        if not 0 < self.overtake_share < 1:
            raise InputError(f"--overtake-share is {self.overtake_share}, not between 0 and 1.")
        if self.max_queue < 0 or not 0 <= (self.park_gib or 0) < math.inf:
            raise InputError("--max-queue and --park-gib must be 0 or more.")
        check_range("--drain-s", self.drain_s, 0, 86400)
        check_range("--rejoin-s", self.rejoin_s, 1, 3600)
        groups = self.batch_groups
        if groups != "auto" and not (groups.isdecimal() and int(groups)):
            raise InputError(f"--batch-groups is '{groups}'. Write auto, or a number from 1.")

    def plan_options(self, use_all_devices: bool) -> PlanOptions:
        shared = {field.name for field in dataclasses.fields(PlanOptions)} & vars(self).keys()
        return planning.plan_options(
            **{name: getattr(self, name) for name in shared},
            layer_split=self.layer_split,
            objective=self.layer_split_objective,
            use_all_devices=use_all_devices,
        )

    def policy(self) -> "Policy":
        from gateway.scheduler.pieces import parse_split_piece
        from gateway.scheduler.scheduler import Policy

        groups = None if self.batch_groups == "auto" else int(self.batch_groups)
        return Policy(
            parse_split_piece(self.split_piece),
            groups,
            self.overtake_share,
            self.max_queue,
            spec=self.spec,
        )


def addresses(text: str) -> tuple[Address, ...]:
    parsed = tuple(Address.parse(part) for part in text.split(","))
    if len(set(parsed)) < len(parsed):
        raise InputError("--workers names a worker twice. Each holds one stage.")
    return parsed
