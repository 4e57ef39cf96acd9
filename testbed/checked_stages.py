"""These stages remember their steps, so that the reference can check every token afterwards."""

import contextlib
from functools import partial
from unittest import mock

import numpy as np

from testbed.choices import FollowingOps
from testbed.draft_passes import draft_passes
from testbed.stages import Stages, finish, prompt
from worker_svc.backends import reference

# These bound the error of each token's logits, as a share of their norm. The coarsest rounding in
# a run decides which one holds.
TOLERANCES = {
    # The CPU, with f32 weights and KV, only sums in another order than torch does.
    "f32": 1e-4,
    # Real cards round the inputs of products and attention to f16, by up to 0.05%, as f16 KV does.
    # Most tokens then differ by 0.1% to 0.2%, and a delta net magnifies that tenfold for some.
    "f16": 0.02,
    # Quantised products and int8 KV round each block of inputs to 8 bits, which moves it by about
    # 0.6%, and a token passes a dozen or more of those. Real cards also sum an F16 matrix's
    # products in f16, which is about as coarse.
    "8 bits": 0.05,
}


class CheckedStages(Stages):
    def __init__(self, gpu, model, split=(), link_gbps=1.0, *, log, **changes):
        """Load stages as `Stages` does, and choose the tolerance that their rounding needs.

        `log` is the `ChoiceLog` that records which experts and keys the device chooses.
        """
        super().__init__(gpu, model, split, link_gbps, **changes)
        log.take()  # the warm-up's choices
        self.tolerance = TOLERANCES[coarsest_rounding(gpu.device, model, changes.get("kv", "f32"))]
        self._log = log
        self._new_reference = partial(Stages.reference, model, **changes | {"kv": "f32"})
        self._finished = []  # each step, with its logits

    def start(self, step):
        """Run a step as a generator, as `Stages.start` does, and keep it with its logits."""
        logits = yield from super().start(step)
        self._finished.append((step, logits))
        return logits

    def assert_matches_reference(self):
        """Run all the steps so far on the reference, in the order in which they ended."""
        with self._following_reference() as stages:
            expected = [finish(stages.start(step)) for step, _ in self._finished]
        actual = [logits for _, logits in self._finished]
        assert_within(self.tolerance, *(np.vstack([*filter(len, x)]) for x in (actual, expected)))

    def assert_draft_layer_matches_reference(self):
        """Decode with several mixes of right and wrong drafts, and check each draft layer pass."""
        actual = _draft_passes(self)
        with self._following_reference() as stages:
            assert_within(self.tolerance, actual, _draft_passes(stages))

    @contextlib.contextmanager
    def _following_reference(self):
        """Yield new torch reference stages, which use the experts and keys that these chose."""
        ops = partial(FollowingOps, choices=self._log.take(), margin=self.tolerance)
        with mock.patch.object(reference, "TorchOps", ops):
            yield self._new_reference()


def coarsest_rounding(device, model, kv):
    """Return the key of `TOLERANCES` for this model on this device, with this type of KV cache."""
    formats = {tensor.format.name for tensor in model.tensors.values()}
    has_f16 = "F16" in formats
    if kv == "int8" or formats - {"F32", "F16"} or (has_f16 and not device.is_host):
        return "8 bits"
    return "f16" if kv == "f16" or has_f16 or not device.is_host else "f32"


def assert_within(tolerance, actual, expected):
    """Assert that every row's error, by its norm, is at most this share of the expected row."""
    assert actual.shape == expected.shape and expected.std() > 0.1
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (errors <= tolerance).all(), f"The logits differ by {errors.round(4)}."


def _draft_passes(stages):
    """Run the draft layer through fixed decode steps, and return a row for each of its passes.

    A row is the pass's normalised hidden state, and then its best logits. Those are sorted, since
    rounding may change their order.
    """

    def own_tokens(position):
        return np.arange(100 + position, 132 + position)

    windows = [(0, 0), (2, 1), (0, 3), (3, 0), (1, 1)] * 2
    steps = draft_passes(stages, prompt(50), windows)
    steps += draft_passes(stages, prompt(50), windows[:3], own_tokens)
    passes = (each for _, candidates in steps for each in candidates)
    return np.array([[*x.state.ravel() / x.state.std(), *np.sort(x.logits)] for x in passes])
