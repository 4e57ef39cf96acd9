"""The real scheduler on simulated stages, with an encoder that takes time."""

from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from evener.pipeline.images import ImagePart, PromptImage, image_tokens, is_image, tokens_seen_ahead
from gateway.scheduler import images
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.scheduler import Policy
from testbed.fakes.simulation import Simulation, alone

STAGES = 2
ENCODE_S = 1.0


def image(name, is_bidirectional=False):
    """Return one of two grids, of 24 and 6 tokens."""
    parts = [ImagePart("a", 4, 6, is_bidirectional), ImagePart("b", 2, 3), ImagePart("c")]
    return PromptImage(name.encode(), b"", image_tokens(parts, name.encode(), str.encode))


def embeddings_of(tokens):
    """Each embedding is its own token, so one in the wrong place shows."""
    return np.array(tokens, np.uint32)[is_image(tokens)].view(np.float32)[:, None]


class WithEncoder(Simulation):
    def __init__(self, policy=None, **sizes):
        sizes = {"slots": 2, "chunk": 32, "swap_budget_tokens": 4096} | sizes
        super().__init__(Capacity(STAGES, **sizes), policy or Policy(), lambda *_: 1e-3, layers=2)
        self.encoded = []
        self._is_encoding = False

    def ask(self, name, *contents, max_tokens=4):
        """Each of `contents` is an image, or a number of text tokens."""
        prompt = [t for x in contents for t in (range(x) if isinstance(x, int) else x.tokens)]
        own = [each for each in contents if not isinstance(each, int)]
        return self.submit(name, prompt, max_tokens, images=own)

    def _schedule_and_send(self):
        super()._schedule_and_send()
        if not self._is_encoding and (wanted := self.scheduler.next_image()):
            self._is_encoding = True
            self.after(ENCODE_S, partial(self._supply, wanted))

    def _supply(self, wanted):
        self._is_encoding = False
        self.encoded.append(wanted)
        self.scheduler.supply(wanted, embeddings_of(wanted.tokens))
        self._schedule_and_send()

    def _arrive(self, index, step, inputs):
        for row in step.rows:
            sent = np.empty((0, 1), np.float32) if row.embeddings is None else row.embeddings
            assert sent.tobytes() == embeddings_of(row.tokens).tobytes()
            assert not tokens_seen_ahead([*row.tokens, row.next_token])[-2]
        super()._arrive(index, step, inputs)


def test_a_next_turn_neither_encodes_nor_prefills_the_earlier_image():
    simulation = WithEncoder()
    first = simulation.ask("first", 5, image("one"), 5)
    simulation.run()
    second = simulation.ask("second", 5, image("one"), 5, image("two"), 3)
    simulation.run()
    assert simulation.encoded == [image("one"), image("two")]
    assert second.cached_tokens == len(first.prompt)


def test_the_same_words_with_another_image_share_only_what_precedes_it():
    simulation = WithEncoder()
    simulation.ask("first", 70, image("one"), 40)
    simulation.run()
    second = simulation.ask("second", 70, image("two"), 40)
    simulation.run()
    assert second.cached_tokens == 64
    assert second.tokens == alone(second.prompt, 4, STAGES)


def test_a_stream_decodes_while_an_image_is_encoded():
    simulation = WithEncoder()
    stream = simulation.ask("stream", 5, max_tokens=400)
    simulation.ask("picture", image("one"), 5)
    simulation.run()
    assert stream.times_s[-1] > ENCODE_S
    assert np.diff(stream.times_s).max() < ENCODE_S / 20


def test_only_the_images_just_ahead_of_a_prefill_are_held(monkeypatch):
    monkeypatch.setattr(images, "ENCODE_AHEAD_TOKENS", 100)
    simulation = WithEncoder(Policy(split_piece=0))
    reply = simulation.ask("long", *(x for name in "abcdef" for x in (image(name), 150)))
    simulation.run(until=lambda: len(simulation.encoded) == 4)
    assert reply.prefilled_tokens > 2 * 150
    simulation.run()
    assert reply.tokens == alone(reply.prompt, 4, STAGES)


CONTENTS = st.lists(st.integers(1, 50) | st.sampled_from("abc"), max_size=5)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(0, 4), CONTENTS), min_size=1, max_size=6),
    st.booleans(),
    st.sampled_from(["auto", 0]),
    st.floats(0, 6),
)
def test_replies_are_right_through_sharing_swapping_and_a_move(asked, is_gemma, piece, move_s):
    simulation = WithEncoder(
        Policy(split_piece=piece), state_tokens=8 if is_gemma else 0, disk_budget_tokens=4096
    )
    for index, (at_s, contents) in enumerate(asked):
        own = [image(x, is_gemma) if isinstance(x, str) else x for x in contents]
        simulation.after(at_s, partial(simulation.ask, str(index), *own, 2))
    simulation.after(move_s, simulation.move)
    simulation.run()
    for reply in simulation.replies.values():
        assert reply.tokens == alone(reply.prompt, 4, STAGES)
