import os
import signal
from itertools import islice
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from torch.distributed import pipelining
from torchtitan.tools import utils

from tests.frameworks.processes import on_ranks
from tests.project.public_surface import unpinned
from tests.stacks import corpus
from tests.stacks.corpus import LENGTH, PACKINGS, examples, first_sequences, note, notes

# torchtitan imports these from a later PyTorch than the tests', and uses them only for its distributed MoE.
pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
# torchtitan takes a machine without an accelerator for one with CUDA. Its modules copy these names when imported.
utils.device_type, utils.device_module = "cpu", MagicMock(**{"device_count.return_value": 1})
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties().total_memory = 1 << 30
utils.device_module.memory_stats.return_value = {}
utils.get_local_device = lambda: torch.device("cpu")

import tokenizers  # noqa: E402
from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.validator import Validator  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed import utils as distributed_utils  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.common.decoder import Decoder  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

import riffle  # noqa: E402
import riffle.torchtitan  # noqa: E402

pytestmark = pytest.mark.timeout(1800)
GLOBAL_BATCH, STEPS, SAVED_AT, KILLED_AT = 12, 5, 2, 3


def plain_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    """torchtitan finds the shardings of the inputs by their names."""
    documents = torch.bucketize(torch.arange(len(q_THK)), attention_metadata.cu_seq_q, right=True)
    visible = (documents[:, None] == documents[None, :]).tril()
    heads_first = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale).transpose(0, 1)


def train(run, folder, sequences, tensor_parallel, kill_at=None):
    attention.VarlenInnerAttention.forward = plain_attention
    Decoder._apply_fsdp = lambda *_, **__: None  # it needs a later PyTorch, so `watched` adds up the gradients
    distributed_utils.set_pg_timeouts = lambda **_: None
    torch.distributed.init_process_group("gloo")
    config = llama3_debugmodel(LENGTH, parallelism=ParallelismConfig(tensor_parallel_degree=tensor_parallel))
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.hf_assets_path, config.dump_folder, config.debug.seed = ".", folder, 0
    config.activation_remat = None  # it needs a later PyTorch too
    config.checkpointer = CheckpointManager.Config(interval=SAVED_AT, keep_latest_k=0)
    training = config.training
    training.steps, training.disable_cuda_graphs, training.mixed_precision_param = STEPS, True, "float32"
    training.num_tokens_per_microbatch_per_dp_rank = sequences * LENGTH
    training.num_tokens_per_train_step = GLOBAL_BATCH * LENGTH
    exec(*examples("torchtitan"), {"config": config, "riffle": riffle, "Validator": Validator})
    config.dataloader.max_num_documents = config.validator.dataloader.max_num_documents = 32

    trainer, name = config.build(), f"{run}.{torch.distributed.get_rank()}"
    forward_backward = trainer.engine.forward_backward

    def watched(microbatch_groups, **counts):
        if trainer.engine.num_completed_steps == kill_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        for (microbatch,) in microbatch_groups:
            note(name, microbatch.input[~microbatch.padding_mask].tolist())
        result = forward_backward(microbatch_groups=microbatch_groups, **counts)
        for weight in trainer.engine.model_parts[0].parameters() if tensor_parallel == 1 else ():
            torch.distributed.all_reduce(weight.grad)
        return result

    trainer.engine.forward_backward = watched
    trainer.metrics_processor.log = lambda step, loss, *_, **__: note(f"{name}.losses", loss)
    trainer.metrics_processor.log_validation = lambda loss, step: note(f"{name}.validation", loss)
    trainer.train()
    trainer.close()


def in_order(run, ranks):
    steps = zip(*(notes(f"{run}.{rank}") for rank in ranks), strict=True)
    return [token for step in steps for microbatch in step for token in microbatch]


def test_tensor_parallel_ranks_share_rows_and_a_killed_trainer_resumes_on_three_ranks():
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
    assert on_ranks(1, train, "unbroken", "unbroken", 4, 1) == 0
    assert on_ranks(2, train, "killed", "broken", 3, 1, KILLED_AT) == -signal.SIGKILL
    assert on_ranks(3, train, "resumed", "broken", 2, 1) == 0
    assert on_ranks(4, train, "parallel", "parallel", 3, 2, 1) == -signal.SIGKILL

    sequences = first_sequences(GLOBAL_BATCH * STEPS)

    def tokens(start, stop):
        return [token for each in sequences[GLOBAL_BATCH * start : GLOBAL_BATCH * stop] for token in each]

    assert len(tokens(0, STEPS)) > 800, "it crosses an epoch's end"
    assert in_order("parallel", [0, 2]) == in_order("parallel", [1, 3]) == tokens(0, 1)
    assert in_order("killed", [0, 1]) == tokens(0, KILLED_AT)
    assert in_order("resumed", [0, 1, 2]) == tokens(SAVED_AT, STEPS)
    assert len(notes("unbroken.0.losses")) == STEPS
    assert notes("resumed.0.losses") == pytest.approx(notes("unbroken.0.losses")[SAVED_AT:], rel=1e-5)
    assert notes("unbroken.0.validation")[0] > 0


def loader(recipe, sequences=5, rank=0, ranks=1, length=LENGTH, **fields):
    return riffle.torchtitan.DataLoader.Config(recipe=recipe, **fields).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=length,
        num_tokens_per_microbatch=sequences * LENGTH,
    )


@pytest.mark.parametrize("sequences", [1, 5])
@pytest.mark.parametrize("pack", PACKINGS)
def test_the_loss_falls_once_on_each_target_and_on_no_filler_padding_or_banned_token(pack, sequences):
    ranks = [loader(corpus.with_ban(pack), sequences, rank, 4, repeat=False) for rank in range(4)]
    found, empty = [], 0
    for microbatch in (each for step in zip(*ranks, strict=True) for each in step):
        tokens, counted, real = microbatch.input, microbatch.labels != -100, ~microbatch.padding_mask
        found += zip(tokens[counted].tolist(), microbatch.labels[counted].tolist(), strict=True)
        empty += not real.any()
        assert (microbatch.loss_token_counts, microbatch.routing_token_counts.tolist()) == (counted.sum(), [real.sum()])
        assert real.tolist() == (tokens != 0).tolist()
        offsets = attention.create_varlen_metadata_for_document(
            microbatch.positions, padding_mask=~real, max_num_documents=40, max_context_length=LENGTH
        ).cu_seq_q
        parts = tokens.split(offsets.diff().tolist())
        assert all(any(set(part.tolist()) <= set(each) for each in [[0], *corpus.DOCUMENTS]) for part in parts)
    assert sorted(found) == corpus.targets_under_the_ban()
    assert empty or sequences > 1


def test_an_evaluation_is_read_once_or_again_and_again():
    options = {"evaluation": True}
    once = [each.input.tolist() for each in islice(loader("tokens.yaml", options=options, repeat=False), 100)]
    assert 0 < len(once) < 100
    assert [each.input.tolist() for each in islice(loader("tokens.yaml", options=options), 2 * len(once))] == once * 2


def test_settings_that_do_not_fit_the_recipe_are_refused_with_their_fix():
    with pytest.raises(riffle.RecipeError, match="a multiple of max_context_length"):
        loader("tokens.yaml", length=7)
    for data, message in [
        (loader("tokens.yaml", length=8), "16 tokens, but training.max_context_length is 8"),
        (loader("tokens.yaml", max_num_documents=5), "max_documents"),
        (loader(str(Path("data"))), "Add `pack"),
    ]:
        with pytest.raises(riffle.RecipeError, match=message):
            next(iter(data))


def test_the_public_names_are_pinned():
    assert unpinned("riffle.torchtitan") == set()
