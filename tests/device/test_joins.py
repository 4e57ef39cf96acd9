"""Matrices that share an input run as one product on a card."""

import pytest

from testbed.stages import prompt
from worker_svc.backends.ggml import joins


@pytest.fixture
def joined(monkeypatch):
    """Return the set that gathers each joined product's roles, such as "attn_q attn_k"."""

    def product(x, run, weights, original=joins.product):
        found.add(" ".join(each.matrix.name.split(".", 2)[2][: -len(".weight")] for each in run))
        return original(x, run, weights)

    found = set()
    monkeypatch.setattr(joins, "product", product)
    return found


@pytest.mark.parametrize(
    ("family", "dense_format", "f16_roles", "expected"),
    [
        ("gpt_oss", "Q8_0", (), {"attn_q attn_k attn_v"}),
        ("gpt_oss", "Q8_0", ("attn_v",), {"attn_q attn_k"}),
        ("gpt_oss", "Q8_0", ("attn_k",), set()),  # the biases of q and v are not neighbours
        ("qwen3_moe", "Q8_0", ("attn_k",), {"attn_q attn_v"}),
        (
            "deepseek_v3",
            "F16",
            (),
            {"attn_q_a attn_kv_a_mqa", "ffn_gate ffn_up", "ffn_gate_shexp ffn_up_shexp"},
        ),
        (
            "qwen4_exp",
            "F32",
            ("ffn_gate_shexp", "ffn_up_shexp"),  # which would lie between the two gates
            {
                "attn_qkv attn_gate",  # with several tokens
                "attn_qkv attn_gate ssm_beta ssm_alpha",
                "attn_q attn_k attn_v indexer.q_proj indexer.k_proj",
                "ffn_gate_inp ffn_gate_inp_shexp",
                "ffn_gate_shexp ffn_up_shexp",  # with several tokens
            },
        ),
    ],
)
def test_decode_joins_the_matrices_of_one_format(
    card, checked, models, joined, family, dense_format, f16_roles, expected
):
    stages = checked(card.gpu, models(family, dense_format, f16_roles=f16_roles))
    stages.logits((0, 0, prompt(9)))
    assert not joined
    stages.logits((0, 9, [1]))
    stages.logits((0, 10, [2]), (1, 0, [3]))
    stages.assert_matches_reference()
    assert joined == expected
