from evener.pipeline.step import Lane
from evener.pipeline.step_queue import TimeShare


def seconds_before(lane, step_s=0.02):
    """How long a stream that always has a step ready keeps `lane` from starting."""
    share, waiting, waited_s = TimeShare(0.25), [lane, Lane.DECODE], 0.0
    while share.pick(waiting) is Lane.DECODE:
        share.charge(Lane.DECODE, step_s, waiting)
        waited_s += step_s
    return waited_s


def test_a_short_prompt_waits_for_one_decode_step_and_a_long_prefill_for_a_burst():
    assert seconds_before(Lane.SHORT) == 0.02
    assert 0.5 < seconds_before(Lane.LONG) < 1
