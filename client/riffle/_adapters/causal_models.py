"""What each causal architecture of Transformers does with packed documents and with labels.

A model does not declare either, and one that ignores `position_ids` trains on without a sign. So the lists below come
from trying a tiny model of each architecture: `python -m tests.frameworks.architectures`.
"""

from __future__ import annotations

from typing import Any

import transformers

# Where `position_ids` start again, these give each document the logits that it has alone.
SEPARATING = frozenset(
    """
    afmoe apertus arcee aria_text biogpt bitnet codegen cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 deepseek_v3
    diffllama doge ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon flex_olmo gemma gemma2 gemma3 gemma3_text
    gemma3n_text gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss
    gptj granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hyperclovax jais2 jetmoe laguna
    llama mellum minicpm3 minimax_m2 ministral ministral3 mistral mixtral modernbert-decoder nanochat nemotron olmo
    olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 solar_open stablelm
    starcoder2 vaultgemma xglm youtu
    """.split()  # noqa: SIM905
)
# All others shift `labels` themselves, and take `shift_labels` in their place.
NOT_SHIFTING = frozenset(
    """
    bart bigbird_pegasus blenderbot blenderbot-small cpmant marian mbart mvp pegasus plbart prophetnet trocr whisper xlm
    xlnet
    """.split()  # noqa: SIM905
)


def is_causal(model: Any) -> bool:
    is_generating = isinstance(model, transformers.PreTrainedModel) and model.can_generate()
    return is_generating and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def uses_flash_attention(model: Any) -> bool:
    return "flash" in _attention(model)


def why_documents_mix(model: Any) -> str | None:
    """None if the model is known to keep packed documents apart."""
    name, config = type(model).__name__, model.config.get_text_config()
    # Code from the hub may reuse an architecture's name.
    is_built_in = any(kind.__module__.startswith("transformers.models.") for kind in type(model).__mro__)
    has_other_layers = not {"full_attention", "sliding_attention"}.issuperset(
        getattr(config, "layer_types", None) or ()
    )
    is_listed = is_built_in and model.config.model_type in SEPARATING
    if not is_listed or has_other_layers or getattr(config, "alibi", False):
        return f"{name} is not known to keep documents apart by position_ids"
    # Nemotron claims to pass a call's arguments on to its attention, and does not.
    is_told_offsets = uses_flash_attention(model) and model.is_backend_compatible() and config.model_type != "nemotron"
    if not is_told_offsets and _attention(model) not in ("eager", "sdpa", "flex_attention"):
        return f'{name} is not known to keep documents apart under {_attention(model)}, as it does under "eager"'
    return None


def _attention(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation or "eager"
