"""With these two kernels a card serves its own misses, inside a decode step's graph.

    route -> fetch -> one product for all choices -> collect -> weighted sum

`experts/in_graph.py` fills their tables, and `experts/doorbells.py` is the CPU's side.
"""

import triton
import triton.language as tl


@triton.jit
def fetch(
    routed,  # [2, choices]: each choice's slot, and whether the CPU owes its output
    ids,  # [tokens, top_k], with rows `ids_stride` apart
    x,  # [tokens, hidden]
    slot_of,  # [layers, experts]: the cache's table as the step began
    is_overwritten,  # for each slot of each pool: whether an earlier layer has fetched into it
    spare_slots,  # [layers, width]: where the misses may go
    fetch_counts,  # [layers, width + 1]: how many of so many missed experts the link takes
    parts,  # [layers, 3, MAX_PARTS]: a part's pool, its host stack, and one expert's 4-byte words
    ram_slot_of,  # [layers, experts]: each expert's slot in its host stack
    report,  # pinned [4, MAX_CHOICES]: see `Doorbells.reports`
    cpu_x,  # pinned, like `x`
    rung,  # pinned
    layer,
    experts,
    first_slot,  # of the layer's pool, in `is_overwritten`
    is_whole,  # whether the pool keeps each expert in the slot of its id
    choices,
    top_k,
    ids_stride,
    width,
    x_count,
    part_count,
    CHOICES: tl.constexpr,
    MAX_CHOICES: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Find a layer's chosen experts in the expert cache, and share its misses with the CPU.

    A choice is one of a token's top-k experts, and a slot is an expert's place in the cache. The
    card copies the first misses from pinned RAM itself. If any are left to the CPU, it writes
    their input to `cpu_x`. It always writes `report`, and then sets `rung` to tell the CPU. A part
    is one of an expert's tensors.

    Every program works out the same assignment, and then copies its own stripe of each expert.
    """
    choice = tl.arange(0, CHOICES)
    is_choice = choice < choices
    expert = tl.load(ids + choice // top_k * ids_stride + choice % top_k, is_choice, -1)
    is_choice &= (expert >= 0) & (expert < experts)  # NaN in a router can give any id
    slot = tl.load(slot_of + layer * experts + expert, is_choice, -1)
    is_overwritten += first_slot
    slot = tl.where(tl.load(is_overwritten + slot, slot >= 0, 0) != 0, -1, slot)
    is_miss = is_choice & (slot < 0)
    ram_slot = tl.load(ram_slot_of + layer * experts + expert, is_miss, 0)

    # Tokens that miss the same expert share one rank, and so one slot and one copy.
    first = tl.min(tl.where(expert[:, None] == expert[None, :], choice[None, :], CHOICES), 1)
    is_first = is_miss & (first == choice)
    rank = tl.sum((is_first[None, :] & (choice[None, :] < first[:, None])).to(tl.int32), 1)
    fetches = tl.load(fetch_counts + layer * (width + 1) + tl.sum(is_first.to(tl.int32)))
    is_fetched = is_first & (rank < fetches)
    is_on_cpu = is_miss & (rank >= fetches)

    # A miss that is the CPU's also gets a slot, since a token's slots must all differ.
    if is_whole:
        slot = tl.where(is_miss, expert, slot)
    else:
        spare = tl.load(spare_slots + layer * width + choice, choice < width, -1)
        is_free = tl.sum((spare[:, None] == slot[None, :]).to(tl.int32), 1) == 0
        is_mine = is_free[None, :] & (tl.cumsum(is_free.to(tl.int32))[None, :] == rank[:, None] + 1)
        slot = tl.where(is_miss, tl.sum(tl.where(is_mine, spare[None, :], 0), 1), slot)
    slot = tl.maximum(slot, 0)

    if tl.program_id(0) == 0:
        tl.store(routed + choice, slot, choice < choices)
        tl.store(routed + choices + choice, is_on_cpu.to(tl.int32), choice < choices)
        # No program takes these for hits: those that this layer hits were not free.
        tl.store(is_overwritten + slot, 1, is_fetched)
        tl.store(report + choice, expert, is_choice)
        tl.store(report + MAX_CHOICES + choice, slot, is_fetched)
        if tl.sum(is_on_cpu.to(tl.int32)) > 0:
            tl.store(report + 2 * MAX_CHOICES + choice, ram_slot, is_on_cpu)
            tl.store(report + 3 * MAX_CHOICES + choice, ram_slot, is_on_cpu)
            _copy(cpu_x, x, x_count, 0, 1, BLOCK)
            tl.debug_barrier()
            tl.atomic_xchg(rung, 1, sem="release", scope="sys")
        else:
            tl.store(rung, 1)

    parts += layer * 3 * MAX_PARTS
    for index in range(fetches):
        is_this = is_first & (rank == index)
        this_ram_slot = tl.sum(tl.where(is_this, ram_slot, 0))
        this_slot = tl.sum(tl.where(is_this, slot, 0))
        for part in range(part_count):
            pool = tl.load(parts + part).to(tl.pointer_type(tl.int32))
            host = tl.load(parts + MAX_PARTS + part).to(tl.pointer_type(tl.int32))
            words = tl.load(parts + 2 * MAX_PARTS + part)
            target = pool + this_slot * words
            source = host + this_ram_slot * words
            _copy(target, source, words.to(tl.int32), tl.program_id(0), tl.num_programs(0), BLOCK)


@triton.jit
def collect(
    outputs,  # [choices, hidden]
    routed,
    cpu_outputs,  # pinned, like `outputs`
    answered,  # pinned
    has_stalled,  # pinned
    choices,
    hidden,
    max_polls,
    BLOCK: tl.constexpr,
):
    """Wait for the CPU to set `answered`, and copy the outputs of its experts over the card's.

    A program takes one of the `choices`, or (token, expert) pairs, and does nothing unless the
    second row of `routed` marks it as the CPU's. After `max_polls` it sets `has_stalled` and stops
    waiting.
    """
    choice = tl.program_id(0)
    if tl.load(routed + choices + choice) != 0:
        polls = 0
        while (tl.load(answered, volatile=True) == 0) & (polls < max_polls):
            # Once a wait has run out, the step is lost, so the later ones end at once.
            polls += 1 + max_polls * tl.load(has_stalled, volatile=True)
        if polls >= max_polls:  # each warp polls for itself, and only one would store a scalar
            tl.store(has_stalled + tl.zeros([BLOCK], tl.int32), 1)
        for start in range(0, hidden, BLOCK):
            column = start + tl.arange(0, BLOCK)
            at = choice * hidden + column
            values = tl.load(cpu_outputs + at, column < hidden, volatile=True)
            tl.store(outputs + at, values, column < hidden)


@triton.jit
def _copy(target, source, count, stripe, stripes, BLOCK: tl.constexpr):
    """Copy one share of `count` values: every `stripes`-th block, from block `stripe`."""
    for start in range(stripe * BLOCK, count, stripes * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count), at < count)
