"""`serve` and `gateway` both take these flags."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from evener.errors import InputError
from evener.records import check_range
from evener.rpc.address import Address
from evener.sizes import expand_size
from evener_cli.flags import option
from evener_cli.flags.planning import PlanningFlags

if TYPE_CHECKING:
    from gateway.scheduler.scheduler import Policy


def _scheduling(name: str, text: str, metavar: str) -> Any:
    """Return a command-line option that `--help` lists under "Scheduling"."""
    return option(name, text, metavar, "Scheduling")


@dataclass(frozen=True, kw_only=True)
class ServingFlags(PlanningFlags):
    rope_scaling: Annotated[
        str, option("rope-scaling", "yarn stretches the model to --context.", "model|yarn[:F]")
    ] = "model"
    split_piece: Annotated[
        str,
        option(
            "split-piece",
            "Tokens prefilled between scheduling decisions; 0 is all.",
            "auto|N|0",
            "Scheduling",
            expand_size,
        ),
    ] = "auto"
    batch_groups: Annotated[
        str, _scheduling("batch-groups", "Decode steps in flight; auto is one a stage.", "auto|G")
    ] = "auto"
    overtake_share: Annotated[
        float,
        _scheduling(
            "overtake-share", "The share of a stage that other steps may take from a prefill.", "F"
        ),
    ] = 0.25
    max_queue: Annotated[
        int, _scheduling("max-queue", "Requests that may wait for a slot.", "N")
    ] = 64
    disk_cache_gib: Annotated[
        float,
        _scheduling("disk-cache-gib", "Disk for conversations, which then outlive a restart.", "G"),
    ] = 0.0
    rebalance: Annotated[
        str, _scheduling("rebalance", "auto moves to a split that is clearly faster.", "off|auto")
    ] = "off"
    drain_s: Annotated[
        float,
        option("drain-s", "Seconds that open requests get to finish on SIGTERM.", "S", "Service"),
    ] = 30.0
    rejoin_s: Annotated[
        float,
        option(
            "rejoin-s",
            "Seconds to wait for a lost worker before planning without it.",
            "S",
            "Service",
        ),
    ] = 10.0

    def __post_init__(self) -> None:
        if not 0 < self.overtake_share < 1:
            raise InputError(f"--overtake-share is {self.overtake_share}, not between 0 and 1.")
        if self.max_queue < 0:
            raise InputError("--max-queue must be 0 or more.")
        check_range("--disk-cache-gib", self.disk_cache_gib, 0, 2**20)
        if self.rebalance not in ("off", "auto"):
            raise InputError(f"--rebalance is '{self.rebalance}'. Write off or auto.")
        check_range("--drain-s", self.drain_s, 0, 86400)
        check_range("--rejoin-s", self.rejoin_s, 1, 3600)
        groups = self.batch_groups
        if groups != "auto" and not (groups.isdecimal() and int(groups)):
            raise InputError(f"--batch-groups is '{groups}'. Write auto, or a number from 1.")

    def policy(self) -> "Policy":
        """Return the scheduler's settings, parsed from these flags."""
        from gateway.scheduler.pieces import parse_split_piece
        from gateway.scheduler.scheduler import Policy

        groups = None if self.batch_groups == "auto" else int(self.batch_groups)
        return Policy(
            parse_split_piece(self.split_piece),
            groups,
            self.overtake_share,
            self.max_queue,
            max_drafts=self.plan_options().max_drafts,
        )


def addresses(text: str) -> tuple[Address, ...]:
    """Parse `--workers`, a comma-separated list of distinct HOST:PORT addresses."""
    parsed = tuple(Address.parse(part) for part in text.split(","))
    if len(set(parsed)) < len(parsed):
        raise InputError("--workers names a worker twice. Each holds one stage.")
    return parsed
