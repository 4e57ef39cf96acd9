"""Chooses the drafts of a decode step's next pass, from lookups and from the draft layer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from evener.pipeline.decode_loop import Drafts, Draws
from evener.pipeline.step import Row, Step
from worker_svc.backends.interface import Candidates, Floats
from worker_svc.drafting.guess import Guess, HitRates
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.policy import DraftPolicy, Layout
from worker_svc.drafting.vocabulary import DraftVocabulary
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import draw_draft

# The chance that the draft layer's guess is right, before any has been scored, by the layer's own
# probability for it: in fifths.
_FIRST_LAYER_RATES = (0.15, 0.3, 0.5, 0.7, 0.9)
# While the draft layer does not pay, it still guesses this often, so that a change is noticed.
_TRIAL_PERIOD_STEPS = 16
# A reply's first drafts may need new graphs, which take several steps' time to record. So its
# lookups wait until they would lately have saved this many steps, which a chance match does not.
MIN_SAVED_STEPS = 2.0
_SAVINGS_DECAY = 0.95  # for each step


@dataclass
class _Reply:
    request_id: str
    lookup: LookupDrafter
    vocabulary: DraftVocabulary | None  # if there is a draft layer
    layer_rates: HitRates = field(default_factory=lambda: HitRates(_FIRST_LAYER_RATES))
    layer_guesses: list[Guess] = field(default_factory=list)  # at the next tokens
    steps_unguessed: int = 0
    saved_steps: float = 0.0  # that lookups would have saved lately
    has_drafted: bool = False


class Proposer:
    """Its choices follow from a step's requests alone, and never from a clock."""

    def __init__(self, history: TokenHistory, policy: DraftPolicy, mtp: MtpDrafter | None) -> None:
        self._history = history
        self._policy = policy
        self._mtp = mtp
        self._size = mtp.model.config.vocabulary if mtp else 0
        self._replies: dict[int, _Reply] = {}  # by slot

    def propose(self, step: Step, draws: Sequence[Draws], states: Floats | None) -> list[Drafts]:
        """`states` are the model's last, if there is a draft layer to read them."""
        replies = list(map(self._follow, step.rows, draws))
        limits = list(map(self._limit, step.rows, draws))
        guesses = [self._look_up(*each) for each in zip(step.rows, replies, strict=True)]
        layout = self._choose(guesses, limits)
        if not any(reply.has_drafted for reply in replies):
            layout = _once_proven(layout, replies)
        if self._mtp and states is not None:
            self._ask_layer(self._mtp, step, draws, states, min(limits), layout.speed_up)
        if replies[0].layer_guesses:
            guesses = [
                max(_before_stop(reply.layer_guesses, row), own, key=_expected_tokens)
                for row, reply, own in zip(step.rows, replies, guesses, strict=True)
            ]
            layout = self._choose(guesses, limits)
        for reply, depth in zip(replies, layout.depths, strict=True):
            reply.has_drafted |= depth > 0
        return list(map(_padded, guesses, layout.depths))

    def _follow(self, row: Row, drawn: Draws) -> _Reply:
        reply = self._replies.get(row.slot)
        length = row.position + 1
        if not reply or (reply.request_id, len(reply.lookup.tokens)) != (row.request_id, length):
            so_far = array("I", self._history.read(row.slot, length).tobytes())
            vocabulary = DraftVocabulary(self._size, so_far) if self._mtp else None
            reply = _Reply(row.request_id, LookupDrafter(so_far), vocabulary)
            self._replies[row.slot] = reply
        tokens = [sample.token for sample in drawn]
        for guess, token in zip(reply.layer_guesses, tokens, strict=False):
            reply.layer_rates.score(guess.band, guess.token == token)
            if guess.token != token:
                break
        reply.layer_guesses = []
        reply.steps_unguessed += 1
        reply.lookup.tokens.extend(tokens)
        if reply.vocabulary:
            reply.vocabulary.extend(tokens)
        return reply

    def _limit(self, row: Row, drawn: Draws) -> int:
        """Return the most drafts that the row's next pass can run. The gateway cuts any others."""
        left = row.budget - len(drawn)
        return left - 1 if left > 0 else self._policy.max_drafts

    def _look_up(self, row: Row, reply: _Reply) -> list[Guess]:
        return _before_stop(reply.lookup.guesses(self._policy.max_drafts), row)

    def _choose(self, guesses: Sequence[Sequence[Guess]], limits: Sequence[int]) -> Layout:
        return self._policy.choose(list(map(_chances, guesses)), limits)

    def _ask_layer(
        self,
        mtp: MtpDrafter,
        step: Step,
        draws: Sequence[Draws],
        states: Floats,
        limit: int,
        rival: float,
    ) -> None:
        """Have the layer follow the step, and make `layer_guesses` if they should beat `rival`."""
        replies = [self._replies[row.slot] for row in step.rows]
        rates = [reply.layer_rates.mean for reply in replies]

        def wants_pass() -> bool:
            chances = [_chances(reply.layer_guesses) for reply in replies]
            return self._policy.wants_pass(chances, rates, limit, rival)

        def pick(rows: list[Candidates]) -> list[int] | None:
            if not all(len(candidates.tokens) for candidates in rows):
                return None
            for row, drawn, reply, candidates in zip(step.rows, draws, replies, rows, strict=True):
                reply.layer_guesses.append(self._guess(row, len(drawn), reply, candidates))
            return [reply.layer_guesses[-1].token for reply in replies] if wants_pass() else None

        is_trial = any(reply.steps_unguessed >= _TRIAL_PERIOD_STEPS for reply in replies)
        if not (is_trial or wants_pass()):
            mtp.follow(step, states, draws)
            return
        for reply in replies:
            reply.steps_unguessed = 0
        enough = [x.vocabulary for x in replies if x.vocabulary and x.vocabulary.is_enough]
        own_tokens = [each.own_tokens for each in enough] if len(enough) == len(replies) else None
        mtp.guess(step, states, draws, own_tokens, pick)

    def _guess(self, row: Row, drawn: int, reply: _Reply, candidates: Candidates) -> Guess:
        earlier = reply.layer_guesses
        known = row.position + drawn
        position = known + 1 + len(earlier)
        token, probability = draw_draft(row, candidates, position, known, self._history, self._size)
        bands = len(_FIRST_LAYER_RATES)
        band = min(int(probability * bands), bands - 1)
        return Guess(token, reply.layer_rates[band] * (earlier[-1].chance if earlier else 1), band)


def _once_proven(layout: Layout, replies: Sequence[_Reply]) -> Layout:
    """Credit the replies with what the layout would save, and withhold it while that is little."""
    saved_steps = len(replies) * (1 - 1 / layout.speed_up)
    for reply in replies:
        reply.saved_steps = _SAVINGS_DECAY * reply.saved_steps + saved_steps
    is_proven = any(reply.saved_steps >= MIN_SAVED_STEPS for reply in replies)
    return layout if is_proven else Layout([0] * len(replies), 1.0)


def _before_stop(guesses: Sequence[Guess], row: Row) -> list[Guess]:
    return list(takewhile(lambda guess: guess.token not in row.stop_tokens, guesses))


def _padded(guesses: Sequence[Guess], depth: int) -> Drafts:
    """A repeated token tends to choose the same experts again, so it is the cheapest padding."""
    tokens = [guess.token for guess in guesses[:depth]]
    return *tokens, *tokens[-1:] * (depth - len(tokens))


def _chances(guesses: Sequence[Guess]) -> list[float]:
    return [guess.chance for guess in guesses]


def _expected_tokens(guesses: Sequence[Guess]) -> float:
    return sum(_chances(guesses))
