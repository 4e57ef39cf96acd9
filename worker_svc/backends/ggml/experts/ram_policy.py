"""These pure functions decide which experts the host's RAM holds.

A *mask* has a truth value for each of [layers, experts]. An expert that is both on the card and in
RAM is a *duplicate*. A CPU stage is like a card that holds nothing.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.planning.ram import DUPLICATED_SHARE
from worker_svc.backends.ggml.experts.policy import Rates

Mask = NDArray[np.bool_]


class _Claim(IntEnum):
    """These are the reasons for an expert to be in RAM, the strongest first."""

    FIRST_OF_LAYER = 0  # which gives the layer a slot to read into, whatever the budget
    NOT_ON_CARD = 1
    COLDEST_ON_CARD = 2  # fetches may overwrite it
    LENDABLE = 3  # a prefill may borrow its slot
    ROOM_FOR_FETCHES = 4  # with few experts on the card, a token's fetches reach beyond the coldest
    ON_CARD = 5
    NONE = 6  # its layer never leaves the card


class RamPlan(NamedTuple):
    held: Mask
    is_ample: bool  # it has every expert that could ever miss
    complements_card: bool  # it has at least all that the card lacks


def plan_ram(
    rates: Rates,
    expert_bytes: Sequence[int],
    budget_bytes: int,
    on_card: Mask,
    lendable_layers: Sequence[int] = (),
    top_k: int = 0,
) -> RamPlan:
    """Choose the experts that RAM holds at first, which also fixes each layer's number of slots.

    Those that the card lacks come first, the hottest ahead. Then come those that the card may lose,
    to a fetch or to a prefill that borrows the memory of the `lendable_layers`.
    """
    is_partial = ~on_card.all(1, keepdims=True)
    claims = np.where(is_partial, _Claim.ON_CARD, _Claim.NONE).repeat(rates.shape[1], 1)
    claims[is_partial & _coldest_on_card(rates, on_card, top_k)] = _Claim.ROOM_FOR_FETCHES
    claims[list(lendable_layers)] = _Claim.LENDABLE
    claims[is_partial & _coldest_on_card(rates, on_card, top_k=0)] = _Claim.COLDEST_ON_CARD
    claims[~on_card] = _Claim.NOT_ON_CARD

    # The card's own come coldest first, and ties go round the layers.
    keys = np.where(on_card, rates, -rates)
    layers = np.flatnonzero(claims[:, 0] != _Claim.NONE)
    claims[layers, np.lexsort((keys, claims))[layers, 0]] = _Claim.FIRST_OF_LAYER
    places = np.lexsort((keys, claims)).argsort()
    order = np.lexsort((places.ravel(), keys.ravel(), claims.ravel()))
    sizes = np.repeat(expert_bytes, rates.shape[1])
    held = claims == _Claim.FIRST_OF_LAYER
    held.flat[order[sizes[order].cumsum() <= budget_bytes]] = True
    held &= claims != _Claim.NONE
    return RamPlan(held, bool(held[claims != _Claim.NONE].all()), bool((held | on_card).all()))


def worth_in_ram(rates: Rates, on_card: Mask, top_k: int) -> Rates:
    """Return how much each of a layer's experts deserves a slot in RAM. The lowest goes first.

    An expert that the card also holds scores below 0, the hottest lowest, unless it is so cold that
    the card may soon drop it.
    """
    is_settled = on_card & ~_coldest_on_card(rates, on_card, top_k)
    return np.where(is_settled, -1 - rates, rates)


def promotions(rates: Rates, in_ram: Mask, min_lead: float) -> list[tuple[int, int]]:
    """Pair a layer's coldest experts in RAM with those outside that are hotter by `min_lead`."""
    coldest = rates.argsort(kind="stable")
    pairs = zip(coldest[in_ram[coldest]], coldest[~in_ram[coldest]][::-1], strict=False)
    return [(int(old), int(new)) for old, new in pairs if rates[new] > rates[old] + min_lead]


def exchanges(
    rates: Rates, on_card: Mask, in_ram: Mask, min_lead: float, count: int
) -> list[tuple[int, int, int]]:
    """Return up to `count` of (layer, an expert both on the card and in RAM, its successor in RAM).

    The successor is on disk, or else only on the card and colder by `min_lead`, so that the card
    can then drop it.
    """
    duplicates = np.where(on_card & in_ram, rates, -np.inf)
    newcomers = np.where(in_ram, np.inf, np.where(on_card, rates + min_lead, -1 - rates))
    hottest = (-duplicates).argsort(kind="stable")
    neediest = newcomers.argsort(kind="stable")
    gains = np.take_along_axis(duplicates, hottest, 1) - np.take_along_axis(newcomers, neediest, 1)
    pairs = np.argwhere(gains > 0)
    layers, ranks = pairs[(-gains[gains > 0]).argsort(kind="stable")[:count]].T
    columns = layers, hottest[layers, ranks], neediest[layers, ranks]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _coldest_on_card(rates: Rates, on_card: Mask, top_k: int) -> Mask:
    """Return the mask of each layer's coldest experts on the card, which fetches may overwrite.

    There are enough for one token's fetches, even while as many slots are being swapped.
    """
    counts = np.maximum(DUPLICATED_SHARE * on_card.sum(-1, keepdims=True), 2 * top_k)
    ranks = np.where(on_card, rates, np.inf).argsort(kind="stable").argsort()
    return np.asarray(on_card & (ranks < counts))
