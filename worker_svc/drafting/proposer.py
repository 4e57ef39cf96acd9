"""Choose the drafts of the next decode step, from lookups and from the draft layer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from evener.pipeline.decode_loop import Drafts, RowSamples
from evener.pipeline.step import Row, Step
from worker_svc.backends.interface import Candidates, Floats
from worker_svc.drafting.acceptance import AcceptanceRates, DraftToken
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.policy import DraftPolicy, Layout
from worker_svc.drafting.vocabulary import DraftVocabulary
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import draw_draft

# How often the draft layer's token is right, before any has been scored. The buckets are fifths of
# the layer's own probability for it.
_PRIOR_LAYER_RATES = (0.15, 0.3, 0.5, 0.7, 0.9)
# While the draft layer does not pay, it still proposes this often, so that a change is noticed.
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
    layer_rates: AcceptanceRates = field(
        default_factory=lambda: AcceptanceRates(_PRIOR_LAYER_RATES)
    )
    layer_drafts: list[DraftToken] = field(default_factory=list)  # for the next tokens
    steps_since_layer: int = 0  # since the draft layer last proposed
    saved_steps: float = 0.0  # that lookups would have saved lately
    has_drafted: bool = False


class Proposer:
    """A proposer's choices follow from a step's requests alone, and never from a clock."""

    def __init__(self, history: TokenHistory, policy: DraftPolicy, mtp: MtpDrafter | None) -> None:
        """Draft by lookups in `history`, and with any `mtp` layer. `policy` says how many."""
        self._history = history
        self._policy = policy
        self._mtp = mtp
        self._size = mtp.model.config.vocabulary if mtp else 0
        self._replies: dict[int, _Reply] = {}  # by slot

    def propose(
        self, step: Step, by_row: Sequence[RowSamples], states: Floats | None
    ) -> list[Drafts]:
        """Return the draft tokens that each row should run in its next decode step.

        `by_row` holds the tokens just sampled, and `states` the model's last hidden states if there
        is a draft layer. A row takes its n-gram lookup's drafts or the draft layer's, whichever
        promise more accepted tokens.
        """
        replies = list(map(self._follow, step.rows, by_row))
        limits = list(map(self._limit, step.rows, by_row))
        drafts = [self._look_up(*each) for each in zip(step.rows, replies, strict=True)]
        policy = self._policy.at_depth(sum(row.position for row in step.rows) / len(step.rows))
        layout = _choose(policy, drafts, limits)
        if not any(reply.has_drafted for reply in replies):
            layout = _once_proven(layout, replies)
        if self._mtp and states is not None:
            self._ask_layer(self._mtp, policy, step, by_row, states, min(limits), layout.speed_up)
        if replies[0].layer_drafts:
            drafts = [
                max(_before_stop(reply.layer_drafts, row), looked_up, key=_expected_tokens)
                for row, reply, looked_up in zip(step.rows, replies, drafts, strict=True)
            ]
            layout = _choose(policy, drafts, limits)
        for reply, depth in zip(replies, layout.depths, strict=True):
            reply.has_drafted |= depth > 0
        return list(map(_padded, drafts, layout.depths))

    def _follow(self, row: Row, samples: RowSamples) -> _Reply:
        """Return the drafting state of the row's request, updated with the tokens just sampled.

        The state is rebuilt from the token history if the slot has a new request or is out of step.
        The draft layer's last drafts are scored against the samples, up to the first wrong one.
        """
        reply = self._replies.get(row.slot)
        length = row.position + 1
        if not reply or (reply.request_id, len(reply.lookup.tokens)) != (row.request_id, length):
            so_far = array("I", self._history.read(row.slot, length).tobytes())
            vocabulary = DraftVocabulary(self._size, so_far) if self._mtp else None
            reply = _Reply(row.request_id, LookupDrafter(so_far), vocabulary)
            self._replies[row.slot] = reply
        tokens = [sample.token for sample in samples]
        for draft, token in zip(reply.layer_drafts, tokens, strict=False):
            reply.layer_rates.score(draft.bucket, draft.token == token)
            if draft.token != token:
                break
        reply.layer_drafts = []
        reply.steps_since_layer += 1
        reply.lookup.tokens.extend(tokens)
        if reply.vocabulary:
            reply.vocabulary.extend(tokens)
        return reply

    def _limit(self, row: Row, samples: RowSamples) -> int:
        """Return the most drafts that the row's next step can run.

        `row.budget` is the tokens that a multi-step decode may still sample. Once it is spent, or
        if there is none, the gateway builds the next step and itself cuts any excess drafts.
        """
        left = row.budget - len(samples)
        return left - 1 if left > 0 else self._policy.max_drafts

    def _look_up(self, row: Row, reply: _Reply) -> list[DraftToken]:
        """Return the row's n-gram drafts, up to the first stop token."""
        return _before_stop(reply.lookup.propose(self._policy.max_drafts), row)

    def _ask_layer(
        self,
        mtp: MtpDrafter,
        policy: DraftPolicy,
        step: Step,
        by_row: Sequence[RowSamples],
        states: Floats,
        limit: int,
        rival: float,
    ) -> None:
        """Run the draft layer over a finished step, and fill `layer_drafts` if drafting pays.

        `by_row` holds the sampled tokens, and `states` the last hidden states. A row may run
        `limit` drafts, and `rival` is the speed-up to beat, which n-gram lookups would give. Every
        few steps the layer drafts regardless, to keep its acceptance rates current.
        """
        replies = [self._replies[row.slot] for row in step.rows]
        rates = [reply.layer_rates.mean for reply in replies]

        def wants_pass() -> bool:
            acceptances = [_acceptances(reply.layer_drafts) for reply in replies]
            return policy.wants_pass(acceptances, rates, limit, rival)

        def pick(rows: list[Candidates]) -> list[int] | None:
            """Add a draft to each reply. Return these tokens, or None if no further pass pays."""
            if not all(len(candidates.tokens) for candidates in rows):
                return None
            for row, samples, reply, candidates in zip(
                step.rows, by_row, replies, rows, strict=True
            ):
                reply.layer_drafts.append(self._sample_draft(row, len(samples), reply, candidates))
            return [reply.layer_drafts[-1].token for reply in replies] if wants_pass() else None

        is_trial = any(reply.steps_since_layer >= _TRIAL_PERIOD_STEPS for reply in replies)
        if not (is_trial or wants_pass()):
            mtp.follow(step, states, by_row)
            return
        for reply in replies:
            reply.steps_since_layer = 0
        usable = [x.vocabulary for x in replies if x.vocabulary and x.vocabulary.is_enough]
        own_tokens = [each.own_tokens for each in usable] if len(usable) == len(replies) else None
        mtp.propose(step, states, by_row, own_tokens, pick)

    def _sample_draft(
        self, row: Row, sampled_tokens: int, reply: _Reply, candidates: Candidates
    ) -> DraftToken:
        """Sample the row's next draft from the layer's candidates, and estimate its acceptance.

        `sampled_tokens` counts the tokens that the step has just sampled for the row. The draft
        follows those and the reply's earlier drafts.
        """
        earlier = reply.layer_drafts
        known = row.position + sampled_tokens
        position = known + 1 + len(earlier)
        token, probability = draw_draft(row, candidates, position, known, self._history, self._size)
        buckets = len(_PRIOR_LAYER_RATES)
        bucket = min(int(probability * buckets), buckets - 1)
        acceptance = reply.layer_rates[bucket] * (earlier[-1].acceptance if earlier else 1)
        return DraftToken(token, acceptance, bucket)


def _choose(
    policy: DraftPolicy, drafts: Sequence[Sequence[DraftToken]], limits: Sequence[int]
) -> Layout:
    """Return how many of its drafts each row should run. `limits` caps each row's number."""
    return policy.choose(list(map(_acceptances, drafts)), limits)


def _once_proven(layout: Layout, replies: Sequence[_Reply]) -> Layout:
    """Return `layout`, the rows' draft counts, or no drafts until drafting has proved worthwhile.

    A reply's first drafts may need new graphs, which are slow to record. So each call adds the
    steps that the layout would save to a decaying sum for each reply, and one sum must reach
    MIN_SAVED_STEPS.
    """
    saved_steps = len(replies) * (1 - 1 / layout.speed_up)
    for reply in replies:
        reply.saved_steps = _SAVINGS_DECAY * reply.saved_steps + saved_steps
    is_proven = any(reply.saved_steps >= MIN_SAVED_STEPS for reply in replies)
    return layout if is_proven else Layout([0] * len(replies), 1.0)


def _before_stop(drafts: Sequence[DraftToken], row: Row) -> list[DraftToken]:
    return list(takewhile(lambda draft: draft.token not in row.stop_tokens, drafts))


def _padded(drafts: Sequence[DraftToken], depth: int) -> Drafts:
    """Return the tokens of the first `depth` drafts, padded to `depth` if there are fewer.

    The padding repeats the last token, which tends to need no other experts.
    """
    tokens = [draft.token for draft in drafts[:depth]]
    return *tokens, *tokens[-1:] * (depth - len(tokens))


def _acceptances(drafts: Sequence[DraftToken]) -> list[float]:
    return [draft.acceptance for draft in drafts]


def _expected_tokens(drafts: Sequence[DraftToken]) -> float:
    """Return how many of these draft tokens are expected to be accepted."""
    return sum(_acceptances(drafts))
