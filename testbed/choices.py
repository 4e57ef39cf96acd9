"""Log the experts and the sparse keys that a ggml device chooses, and have the reference use them.

Where two candidates nearly tie, rounding decides between them, and the token's logits then differ
by as much as a wrong expert would make them. A reference that follows the device's choices differs
from it by rounding alone, so every token can be bounded.
"""

import contextvars
from collections import defaultdict, deque
from functools import partial

import numpy as np
import torch

from worker_svc.backends.ggml import moe
from worker_svc.backends.ggml.cache_access import CacheAccess
from worker_svc.backends.ggml.ops import GgmlOps
from worker_svc.backends.ggml.tensor import floats, ints
from worker_svc.backends.reference import TorchOps

MAX_LOGGED_CHOICES = 2**14
MAX_CANDIDATES = 2**12


class ChoiceLog:
    """Graphs that are recorded from now on append their choices to a tensor on their device.

    The host reads it only in `take`, so logging adds no wait that could hide a race.
    """

    def __init__(self, monkeypatch):
        """Patch ggml's routing and its sparse attention's top-k, so that both log their choices."""
        self._tensors = {}  # by device and by the number of ids in a choice
        self._keys = defaultdict(list)  # by tensor: each row's kind, layer, slot and position
        self._first_rows = {}  # by the batch and the keys that a graph was fed
        moe_layer = contextvars.ContextVar("moe_layer")

        def logged_moe(ops, x, logits, experts, routing, original=GgmlOps.moe):
            moe_layer.set(_layer_of(experts))
            return original(ops, x, logits, experts, routing)

        def logged_route(logits, routing, bias, original=moe.route):
            topk_ids, topk_weights = original(logits, routing, bias)
            tokens_of = partial(_routed, count=logits.shape[0])
            self._append(topk_ids, ("experts", moe_layer.get()), tokens_of)
            return topk_ids, topk_weights

        def logged_pick(builder, scores, count, name, tile, original=CacheAccess._top_k):
            picks = original(builder, scores, count, name, tile)
            self._append(picks, name, partial(_tokens, span=tile))
            return picks

        monkeypatch.setattr(GgmlOps, "moe", logged_moe)
        monkeypatch.setattr(moe, "route", logged_route)
        monkeypatch.setattr(CacheAccess, "_top_k", logged_pick)

    def take(self):
        """Empty the log. Return the choices by kind, layer, slot and position, oldest first."""
        choices = defaultdict(deque)
        self._first_rows.clear()
        for (device, width), tensor in self._tensors.items():
            device.synchronize()
            if keys := self._keys.pop(tensor, None):
                rows = device.read(tensor, floats(len(keys), width).nbytes).view(np.float32)
                for key, ids in zip(keys, rows.reshape(-1, width).astype(int), strict=True):
                    choices[key].append(ids)
        return choices

    def _append(self, ids, name, tokens_of):
        """Add operations to the graph of `ids` that copy them into the log on its device.

        `ids` is [tokens, choices], and `name` is the kind of choice and its layer.
        `tokens_of(batch)` returns each token's slot and position.
        """
        graph = ids.graph
        count, width = ids.shape
        if (graph.device, width) not in self._tensors:
            (tensor,) = graph.device.allocate_tensors([floats(MAX_LOGGED_CHOICES, width)])
            self._tensors[graph.device, width] = tensor
        tensor = self._tensors[graph.device, width]

        def next_rows(batch):
            """Return the log's rows for this batch's tokens, and reserve them if they are new.

            A graph that was prepared ahead may be fed its batch again, and then runs only once.
            """
            keys = tuple((*name, *token) for token in tokens_of(batch))
            logged = self._keys[tensor]
            if (batch, keys) not in self._first_rows:
                self._first_rows[batch, keys] = len(logged)
                logged += keys
            assert len(logged) <= MAX_LOGGED_CHOICES
            return self._first_rows[batch, keys] + np.arange(count, dtype=np.int32)

        # Cards store rows from f32 only, so the ids are looked up among floats.
        numbers = graph.constant(np.arange(MAX_CANDIDATES, dtype=np.float32)[:, None])
        values = graph.op("get_rows", numbers, ids.reshape(-1)).reshape(count, width)
        rows = graph.input(object(), ints(count), next_rows)
        graph.keep(graph.op("set_rows", tensor, values, rows))


class FollowingOps(TorchOps):
    """The reference makes the logged choices, and fails on one that is no near tie with its own.

    A near tie is one that moving each score by `margin` times the scores' size would reverse.
    """

    def __init__(self, backend, batch, choices, margin):
        """Take `choices` from `ChoiceLog.take`, and the relative `margin` of a near tie."""
        super().__init__(backend, batch)
        self._choices = choices
        self._margin = margin

    def moe(self, x, router_logits, experts, routing):
        self._layer = _layer_of(experts)
        return super().moe(x, router_logits, experts, routing)

    def choose_experts(self, logits, routing):
        """Return the experts that the device chose for each token, if they nearly tie with ours."""
        choose = partial(super().choose_experts, routing=routing)
        ids = choose(logits)
        for index, token in enumerate(_routed(self._batch, len(logits))):
            ids[index] = self._follow(("experts", self._layer, *token), logits[index], choose)
        return ids

    def choose_best(self, scores, count, name, span):
        """Return the `count` keys that the device's sparse attention chose for each token.

        `name` is the kind of choice and its layer, and `span` is the run of one slot's tokens that
        `scores` covers. Each choice must nearly tie with the reference's own.
        """
        choose = partial(super().choose_best, count=count, name=name, span=span)
        ids = choose(scores)
        for index, token in enumerate(_tokens(self._batch, span)):
            if (scores[index] > -torch.inf).sum() > count:  # else all of them are read
                ids[index] = self._follow((*name, *token), scores[index], choose)
        return ids

    def _follow(self, key, scores, choose):
        """Return the device's next logged ids for `key`, and assert that rounding explains them.

        `key` is the kind of choice, the layer, the slot and the position. `choose` is how the
        reference would pick from the token's `scores`.
        """
        name = "the choice of {} in layer {}, slot {}, position {}".format(*key)
        assert self._choices[key], f"The device did not log {name}."
        chosen = self._choices[key].popleft().tolist()
        assert is_near_tie(chosen, scores, choose, self._margin), (
            f"Rounding does not explain {name}: {chosen}, from scores of {scores}."
        )
        return torch.tensor(chosen)


def is_near_tie(chosen, scores, choose, margin):
    """Return whether `choose` would pick the ids `chosen`, if `scores` were off by a little.

    The chosen scores are raised and their rivals are lowered, each by `margin` times the scores'
    root mean square. Only rivals are lowered, because an expert that was not chosen still counts
    for its group.
    """
    if not set(chosen) <= set(range(len(scores))):
        return False
    step = margin * scores[scores.isfinite()].square().mean().sqrt()
    nudged = scores.clone()
    nudged[chosen] += step
    lowered = set(chosen)
    while rivals := (own := set(choose(nudged[None])[0].tolist())) - lowered:
        nudged[list(rivals)] -= step
        lowered |= rivals
    return own == set(chosen)


def _layer_of(experts):
    """Return the layer of these experts, from the N in their tensor's name, "blk.N.…"."""
    return int(experts.down.name.split(".")[1])


def _tokens(batch, span):
    """Return the slot and position of each token in `span`, a run of one slot's tokens."""
    positions = batch.positions[span.offset : span.offset + span.tokens]
    return [(span.slot, position) for position in positions.tolist()]


def _routed(batch, count):
    """Return the slot and position of each of the `count` tokens that a layer routed.

    Those are all of the batch's, except in a last layer, which routes only tokens that need logits.
    """
    tokens = [token for span in batch.spans for token in _tokens(batch, span)]
    return tokens if count == len(tokens) else [tokens[row] for row in batch.logit_rows]
