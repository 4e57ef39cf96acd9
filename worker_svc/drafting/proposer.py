"""Chooses the drafts of a decode step's next pass, from lookups and from the draft layer."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from evener.pipeline.decode_loop import Drafts, Draws
from evener.pipeline.step import Row, Step
from worker_svc.backends.interface import Floats
from worker_svc.drafting.guess import Guess, HitRates
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.drafting.mtp import FIRST_RATES, MtpDrafter
from worker_svc.kv.token_history import TokenHistory

# While the draft layer does not pay, it still guesses this often, so that a change is noticed.
_TRIAL_PERIOD_STEPS = 16


@dataclass(frozen=True)
class DraftPolicy:
    """Costs are shares of the time of a step with one token."""

    most: int  # drafts in a step
    token_cost: float  # of each token beyond a step's first
    layer_cost: float  # of a pass through the draft layer and the head


@dataclass
class _Reply:
    request_id: str
    lookup: LookupDrafter
    layer_rates: HitRates = field(default_factory=lambda: HitRates(FIRST_RATES))
    layer_guess: Guess | None = None  # at the next token
    steps_unguessed: int = 0


class Proposer:
    def __init__(self, history: TokenHistory, policy: DraftPolicy, mtp: MtpDrafter | None) -> None:
        self._history, self._policy, self._mtp = history, policy, mtp
        self._replies: dict[int, _Reply] = {}  # by slot

    def propose(self, step: Step, draws: Sequence[Draws], states: Floats | None) -> list[Drafts]:
        """`states` are the model's last, if there is a draft layer to read them."""
        policy, replies = self._policy, [*map(self._follow, step.rows, draws)]
        guesses = [reply.lookup.guesses(policy.most) for reply in replies]
        if self._mtp and states is not None:
            bar = least_chance(len(replies), policy.token_cost, policy.layer_cost)
            wanted = {
                index: reply.layer_rates
                for index, reply in enumerate(replies)
                if _wants_layer(reply, guesses[index], bar)
            }
            guessed = self._mtp.decode(
                step, states, draws, wanted, most=policy.most, least_chance=bar
            )
            for index, theirs in guessed.items():
                replies[index].layer_guess, replies[index].steps_unguessed = theirs[0], 0
                guesses[index] = max(theirs, guesses[index], key=_expected_tokens)
        return choose_drafts(guesses, policy.most, policy.token_cost)

    def _follow(self, row: Row, drawn: Draws) -> _Reply:
        reply, length = self._replies.get(row.slot), row.position + 1
        if not reply or (reply.request_id, len(reply.lookup.tokens)) != (row.request_id, length):
            so_far = array("I", self._history.read(row.slot, length).tobytes())
            reply = self._replies[row.slot] = _Reply(row.request_id, LookupDrafter(so_far))
        if guess := reply.layer_guess:
            reply.layer_rates.score(guess.band, guess.token == drawn[0].token)
        reply.layer_guess, reply.steps_unguessed = None, reply.steps_unguessed + 1
        reply.lookup.tokens.extend(sample.token for sample in drawn)
        return reply


def least_chance(rows: int, token_cost: float, layer_cost: float = 0.0) -> float:
    """That a draft needs in a step of this many rows, to save more time than it takes."""
    return (token_cost * rows + layer_cost) / (1 + token_cost * (rows - 1))


def choose_drafts(rows: Sequence[Sequence[Guess]], most: int, cost: float) -> list[Drafts]:
    """The likeliest of a step's guesses, for as long as one more raises its tokens a second."""
    offers = sorted((-guess.chance, index) for index, row in enumerate(rows) for guess in row)
    counts, tokens, time = Counter[int](), float(len(rows)), 1 + cost * (len(rows) - 1)
    for negated, index in offers[:most]:
        if (chance := -negated) <= cost * tokens / time:
            break
        counts[index], tokens, time = counts[index] + 1, tokens + chance, time + cost
    return [tuple(guess.token for guess in row[: counts[index]]) for index, row in enumerate(rows)]


def _wants_layer(reply: _Reply, looked_up: Sequence[Guess], bar: float) -> bool:
    """A lookup costs nothing, so the layer must promise more than that too."""
    rival = looked_up[0].chance if looked_up else 0.0
    return reply.layer_rates.mean > max(bar, rival) or reply.steps_unguessed >= _TRIAL_PERIOD_STEPS


def _expected_tokens(guesses: Sequence[Guess]) -> float:
    return sum(guess.chance for guess in guesses)
