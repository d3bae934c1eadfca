"""Builds a tiny model of any causal architecture, and tries how it treats packed documents.

python -m tests.frameworks.architectures   prints the result for each that the installed Transformers has.
"""

import contextlib
import inspect
from unittest import mock

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.models.auto import modeling_auto

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): 128,
    ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size", "emb_dim"): 64,
    ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "ffn_hidden_size"): 32,
    ("decoder_ffn_dim", "intermediate_size_mlp", "shared_intermediate_size", "expert_ffn_hidden_size"): 32,
    ("num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "decoder_attention_heads"): 4,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"): 4,
    ("head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "global_head_dim", "hidden_size_per_layer_input"): 16,
    ("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "mamba_chunk_size", "chunk_size", "mamba_d_state"): 8,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_experts_per_tok", "moe_topk", "moe_k"): 2,
    ("n_group", "topk_group", "first_k_dense_replace", "pad_token_id", "bos_token_id", "eos_token_id"): 1,
    ("num_kv_shared_layers",): 0,
    ("sliding_window", "attention_chunk_size"): 6,
    ("is_decoder",): True,
}


def tiny_config(kind):
    known = inspect.signature(kind).parameters
    settings = {name: size for names, size in SIZES.items() for name in names if name in known}
    if "text_config" in known:
        parts = {name: getattr(kind(), name) for name in kind.sub_configs}
        settings |= {name: tiny_config(type(part)) for name, part in parts.items() if part is not None}
    return kind(**settings)


def tiny_model(model_type, attention="eager"):
    kind = getattr(transformers, CLASSES[model_type])
    config = tiny_config(kind.config_class)
    with torch.device("meta"):
        assert kind(config).num_parameters() < 30_000_000
    torch.manual_seed(0)
    return kind._from_config(config, attn_implementation=attention).float().eval()


@contextlib.contextmanager
def flash_attention(model):
    """Transformers' own code for flash attention, over plain kernels in place of those that need a GPU."""

    def dense(q, k, v, causal, softmax_scale, softcap=None):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).contiguous()

    def ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale, softcap=None):
        parts = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), dim=1) for each in (q, k, v)), strict=True)
        return torch.cat([dense(*part, causal, softmax_scale)[0] for part in parts])

    kernels = dense, ragged, None, flash._pad_input, flash._unpad_input
    before, model.config._attn_implementation = model.config._attn_implementation, "flash_attention_2"
    with (
        mock.patch.multiple(flash, _lazy_imports=lambda *_, **__: kernels, _loaded_implementation=None),
        mock.patch("transformers.integrations.flash_attention.get_target_dtype", return_value=None),
    ):
        yield
    model.config._attn_implementation = before


@torch.no_grad()
def abilities(model, **offsets):
    tokens = torch.randint(3, 100, (2, 16), generator=torch.Generator().manual_seed(0))
    positions = torch.tensor([[*range(5), *range(11)], [*range(9), *range(7)]])
    inputs = {"input_ids": tokens, "use_cache": False}
    alone = [model(input_ids=part[None], use_cache=False).logits[0] for part in tokens.ravel().split([5, 11, 9, 7])]
    found = set()
    with contextlib.suppress(TypeError):
        packed = model(**inputs, position_ids=positions, **offsets).logits.flatten(0, 1)
        if (packed - torch.cat(alone)).abs().max() < 1e-5 * packed.abs().max():
            found.add("separates")

    def counts(**labels):
        return model(**inputs, **labels).loss.isfinite()  # the mean of no target is NaN

    none = torch.full_like(tokens, -100)
    if not counts(labels=torch.where(torch.arange(16) == 0, tokens, none)):
        found.add("shifts")
    with contextlib.suppress(TypeError):
        if counts(labels=none, shift_labels=tokens):
            found.add("shift_labels")
    return found


if __name__ == "__main__":
    for model_type in CLASSES:
        try:
            model = tiny_model(model_type)
            result = sorted(abilities(model))
            if "separates" in result and model._supports_sdpa:
                model.set_attn_implementation("sdpa")
                result = sorted(abilities(model).intersection(result))
            print(model.config.model_type, *result, flush=True)
        except Exception as error:
            print(model_type, "could not be tried:", repr(error)[:100], flush=True)
