"""Several replies to one prompt, and loops under a grammar, against real processes."""

import re


def test_each_of_n_constrained_replies_is_the_one_that_its_seed_gives_alone(http):
    body = {"prompt": "Count for me, and then count again. " * 4, "temperature": 1}
    body |= {"grammar": "root ::= ([0-9] [a-c]){20}", "dry_multiplier": 0.8}

    def complete(**more):
        return http.post("/completion", json=body | more).raise_for_status().json()

    replies = complete(n=3, seed=7)
    texts = [reply["content"] for reply in replies]
    assert all(re.fullmatch("([0-9][a-c]){20}", text) for text in texts)
    assert len(set(texts)) == 3
    assert texts == [complete(seed=seed)["content"] for seed in (7, 8, 9)]
    assert [reply["timings"]["prompt_n"] for reply in replies[1:]] == [1, 1]
