"""The lists of architectures, against what a tiny model of each does."""

import pytest
import torch

from riffle._adapters.causal_models import NOT_SHIFTING, SEPARATING, is_causal, why_documents_mix
from tests.frameworks.architectures import abilities, flash_attention, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


def each_of(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in sorted(names)]


@pytest.mark.parametrize("name", each_of(SEPARATING, quick={"llama", "gpt2", "opt", "gptj", "qwen3_moe"}))
def test_a_listed_architecture_keeps_documents_apart(name):
    model, everything = tiny_model(name), {"separates", "shifts", "shift_labels"}
    assert is_causal(model)
    assert why_documents_mix(model) is None
    assert abilities(model) == everything
    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")
        assert abilities(model) == everything
    if model._supports_flash_attn:
        offsets = torch.tensor([0, 5, 16, 25, 32], dtype=torch.int32)
        with flash_attention(model):
            if why_documents_mix(model) is None:
                lengths = {"max_length_q": 11, "max_length_k": 11}
                assert "separates" in abilities(model, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **lengths)


@pytest.mark.parametrize("name", each_of(NOT_SHIFTING, quick={"bart"}))
def test_an_architecture_that_is_listed_as_not_shifting_does_not(name):
    assert "shifts" not in abilities(tiny_model(name))


@pytest.mark.parametrize("name", ["bloom", "mamba", "roberta"])
def test_an_architecture_that_mixes_documents_is_found_out(name):
    model = tiny_model(name)
    assert "separates" not in abilities(model)
    assert "not known to keep documents apart" in why_documents_mix(model)
