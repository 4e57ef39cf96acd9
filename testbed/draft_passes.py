"""Drive a stage's draft layer through windows of several shapes."""

from evener.pipeline.step import Row, Sampled, Sampling
from testbed.stages import step_of

PASSES = 3
DRAFTS = (11, 12)  # fixed, so that a later pass does not depend on how an earlier one rounded


def draft_passes(stages, tokens, windows, own_tokens=None):
    """Prefill most of `tokens`, decode the rest with drafts, and run the draft layer each step.

    `windows` has each step's numbers of right and of wrong draft tokens. `own_tokens(position)`, if
    given, returns further token ids for a pruned head to score. Without it the whole head is used.
    Return for each step the position that it reached, and the candidates of each draft pass.
    """
    position = len(tokens) - 1 - sum(1 + right for right, _ in windows)
    last = stages.stages[-1]
    stages.logits(Row(1, 0, tokens[:9], next_token=tokens[9]))
    stages.logits(Row(1, 9, tokens[9:position], next_token=tokens[position]))
    results = []

    def pick(rows):
        """Keep a pass's candidates, and return the next fixed draft token, or none to stop."""
        passes = results[-1][1]
        passes += rows
        return DRAFTS[len(passes) - 1 : len(passes)]

    for right, wrong in windows:
        end = position + 1 + right
        row = Row(1, position, [*tokens[position:end], *[200] * wrong], Sampling())
        stages.logits(row, drafts=True)
        draws = [[Sampled(token) for token in tokens[position + 1 : end + 1]]]
        results.append((end, []))
        own = None if own_tokens is None else [own_tokens(end)]
        last._mtp.propose(step_of(row, drafts=True), last._states, draws, own, pick)
        position = end
    return results
