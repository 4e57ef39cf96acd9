"""Whose turn it is, under random arrivals and departures."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.router.turns import STALL_S, Ticket, Turns

MODELS = "abc"
EVENTS = st.lists(st.sampled_from(MODELS) | st.integers(0, 9) | st.none(), max_size=80)


@settings(max_examples=300)
@given(EVENTS)
def test_no_request_is_cut_or_misrouted_or_waits_through_two_turns_of_a_model(events):
    """A letter is a request for that model, a number ends one, and None lets the router act."""
    turns = Turns(sleep_after_s=None)
    turns_seen = {}  # by each open request, while it waited

    def act():
        if turns.model is None and (model := turns.next_model):
            for ticket in turns.waiting:
                turns_seen[ticket].append(model)
            turns.begin(model, 0)
        elif turns.is_over(0):
            assert not turns.admitted
            turns.end()

    def end(ticket):
        turns.leave(ticket, 0)
        seen = turns_seen.pop(ticket)
        assert len(seen) == len(set(seen))

    for event in events:
        if isinstance(event, str):
            others_wait = bool(turns.waiting)
            ticket = Ticket(event)
            turns_seen[ticket] = []
            turns.arrive(ticket, 0)
            assert (ticket in turns.admitted) == (event == turns.model and not others_wait)
        elif event is None:
            act()
        elif turns_seen:
            end([*turns_seen][event % len(turns_seen)])
        assert all(ticket.model == turns.model for ticket in turns.admitted)
        assert {*turns.waiting, *turns.admitted} == turns_seen.keys()

    for _ in range(2 * len(MODELS) + 1):
        for ticket in [*turns.admitted]:
            end(ticket)
        act()
    assert not turns.waiting


def serving(ticket, sleep_after_s=None):
    turns = Turns(sleep_after_s)
    turns.arrive(ticket, 0)
    turns.begin(ticket.model, 0)
    return turns


def test_idle_time_counts_from_the_end_of_the_last_request():
    turns = serving(ticket := Ticket("a"), sleep_after_s=5)
    assert not turns.is_over(10)
    turns.leave(ticket, 10)
    assert not turns.is_over(14.9)
    assert turns.is_over(15)


def test_a_turn_goes_on_once_the_other_models_client_gives_up():
    turns = serving(Ticket("a"))
    turns.arrive(other := Ticket("b"), 1)
    turns.arrive(behind := Ticket("a"), 2)
    turns.leave(other, 3)
    assert behind in turns.admitted


def test_a_long_reply_keeps_the_turn_and_a_client_that_stops_reading_does_not():
    turns = serving(Ticket("a"))
    turns.arrive(Ticket("b"), 1)
    turns.note_work(1000)
    assert not turns.is_over(1001)
    assert turns.is_over(1000 + STALL_S)
