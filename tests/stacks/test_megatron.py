import itertools
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank

import riffle
import riffle.megatron
from tests.frameworks.processes import on_ranks
from tests.project.public_surface import unpinned
from tests.stacks import corpus
from tests.stacks.corpus import LENGTH, PACKINGS, examples, first_sequences, note, notes

pytestmark = pytest.mark.timeout(900)
OPEN, SAVE, PROVIDER = examples("Megatron")
GLOBAL_BATCH, STEPS, SAVED_AT, KILLED_AT = 12, 6, 2, 3


def start(**degrees):
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(**degrees)


@pytest.fixture
def alone():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def sequences(microbatch):
    return [row[row != 0].tolist() for row in microbatch["tokens"]]


def train(run, folder, micro_batch_size, tensor_parallel, kill_at=None):
    """A table of logits for each token, under Megatron's schedule and in its checkpoints."""
    torch.cuda.current_device, torch.cuda.synchronize, zeros = lambda: "cpu", lambda: None, torch.zeros
    torch.zeros = lambda *sizes, device=None, **options: zeros(*sizes, **options)  # the schedule names "cuda"
    start(tensor_model_parallel_size=tensor_parallel)
    rank, group = torch.distributed.get_rank(), parallel_state.get_data_parallel_group()
    model = torch.nn.Embedding.from_pretrained(torch.zeros(800, 800, dtype=torch.float64), freeze=False)
    model.config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, calculate_per_token_loss=True)
    model.model_type, model.set_input_tensor = ModelType.encoder_or_decoder, lambda _: None
    state = {"table": dist_checkpointing.ShardedTensor.from_rank_offsets("table", model.weight.data, replica_id=rank)}
    scope = globals() | {"state": state, "folder": folder, "micro_batch_size": micro_batch_size}
    exec(OPEN, scope := scope | {"resuming": (resuming := Path(folder, "metadata.json").exists())})
    if resuming:
        model.weight.data = dist_checkpointing.load(state, folder)["table"]

    def forward_step(data_iterator, model):
        microbatch = next(data_iterator)
        note(f"{run}.{rank}", sequences(microbatch))
        losses = torch.nn.functional.cross_entropy(
            model(microbatch["tokens"]).mT, microbatch["labels"], reduction="none"
        )
        return losses, lambda losses: (
            (losses * microbatch["loss_mask"]).sum(),
            microbatch["loss_mask"].sum().int(),
            {},
        )

    for step in range(SAVED_AT if resuming else 0, STEPS):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=scope["data"],
            model=model,
            num_microbatches=GLOBAL_BATCH // micro_batch_size // group.size(),
            seq_length=LENGTH,
            micro_batch_size=micro_batch_size,
        )
        torch.distributed.all_reduce(model.weight.grad, group=group)
        model.weight.data -= model.weight.grad
        model.zero_grad()
        if kill_at and step + 1 == SAVED_AT:
            Path(folder).mkdir(exist_ok=True)
            exec(SAVE, scope)
        if step + 1 == kill_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    torch.save(model.weight.data, f"{run}.{rank}.pt")


def in_order(run, ranks):
    steps = zip(*(notes(f"{run}.{rank}") for rank in ranks), strict=True)
    return [sequence for step in steps for microbatch in step for sequence in microbatch]


def test_tensor_parallel_ranks_share_rows_and_a_killed_run_resumes_on_three_ranks():
    assert on_ranks(1, train, "unbroken", "unused", 4, 1) == 0
    assert on_ranks(4, train, "killed", "saved", 3, 2, KILLED_AT) == -signal.SIGKILL
    assert on_ranks(3, train, "resumed", "saved", 2, 1) == 0

    expected = first_sequences(GLOBAL_BATCH * STEPS)
    assert sum(map(len, expected)) > 800, "it crosses an epoch's end"
    assert in_order("killed", [0, 2]) == in_order("killed", [1, 3]) == expected[: GLOBAL_BATCH * KILLED_AT]
    assert in_order("resumed", [0, 1, 2]) == expected[GLOBAL_BATCH * SAVED_AT :]
    assert torch.load("unbroken.0.pt").any()
    torch.testing.assert_close(torch.load("resumed.0.pt"), torch.load("unbroken.0.pt"), rtol=0, atol=1e-12)


@pytest.mark.parametrize("degree", ["context_parallel_size", "pipeline_model_parallel_size"])
def test_context_and_pipeline_parallel_ranks_share_rows(degree):
    def read():
        start(**{degree: 2})
        microbatch = next(riffle.megatron.DataIterator("tokens.yaml", 2))
        note(f"read.{torch.distributed.get_rank()}", [parallel_state.get_data_parallel_rank(), sequences(microbatch)])
        if degree == "context_parallel_size":
            assert {each.shape for each in get_batch_on_this_cp_rank(microbatch).values()} == {(2, LENGTH // 2)}
            with pytest.raises(riffle.RecipeError, match="context parallelism"):
                riffle.megatron.DataIterator("tokens.yaml", 1, cu_seqlens=True)

    assert on_ranks(4, read) == 0
    expected = first_sequences(4)
    assert sorted(notes(f"read.{rank}")[0] for rank in range(4)) == [[0, expected[:2]]] * 2 + [[1, expected[2:]]] * 2


@pytest.mark.parametrize("consumed", [0, 7, 102, 103])
def test_the_provider_for_megatron_lm_goes_on_from_any_count_of_samples(alone, consumed):
    args = SimpleNamespace(micro_batch_size=3, consumed_train_samples=consumed, consumed_valid_samples=consumed // 2)
    exec(PROVIDER, scope := {"riffle": riffle, "get_args": lambda: args})
    train, validation, _ = scope["datasets_provider"]([0, 0, 0])
    for data, split, count in (train, "train", consumed), (validation, "validation", consumed // 2):
        wrapped = RerunDataIterator(data)
        found = [sequence for _ in range(20) for sequence in sequences(next(wrapped))]
        assert found == first_sequences(count + 60, split)[count:]


def test_a_count_of_samples_goes_forward_from_a_checkpoint_which_notices_other_data(alone):
    data = riffle.megatron.DataIterator("tokens.yaml", 4)
    next(data)
    resume = data.stream.checkpoint()
    found = next(riffle.megatron.DataIterator("tokens.yaml", 2, consumed_samples=9, resume=resume))
    assert sequences(found) == first_sequences(11)[9:]
    assert riffle.megatron.DataIterator("tokens.yaml", 2, consumed_samples=1 << 33).stream.position == 1 << 33
    with pytest.raises(riffle.CheckpointError, match="after 4 samples"):
        riffle.megatron.DataIterator("tokens.yaml", 2, consumed_samples=3, resume=resume)
    Path("data/part.jsonl").write_text(Path("data/part.jsonl").read_text() * 2)
    with pytest.raises(riffle.CheckpointError, match="accept_changes"):
        riffle.megatron.DataIterator("tokens.yaml", 2, consumed_samples=9, resume=resume)


@pytest.mark.parametrize("cu_seqlens", [False, True])
@pytest.mark.parametrize("pack", PACKINGS)
def test_the_loss_falls_once_on_each_target_and_on_no_filler_padding_or_banned_token(alone, pack, cu_seqlens):
    data = riffle.megatron.DataIterator(corpus.with_ban(pack), 5, evaluation=True, cu_seqlens=cu_seqlens)
    found = []
    for microbatch in itertools.islice(data, len(data.stream)):
        tokens, labels, mask, positions = (
            microbatch[name] for name in ("tokens", "labels", "loss_mask", "position_ids")
        )
        assert {each.shape for each in (tokens, labels, mask, positions)} == {(1, 80) if cu_seqlens else (5, 16)}
        assert (mask.dtype, labels.dtype, labels.min()) == (torch.float32, torch.int64, 0)
        found += zip(tokens[mask == 1].tolist(), labels[mask == 1].tolist(), strict=True)
        if cu_seqlens:
            [offsets] = microbatch["cu_seqlens"]
            parts = tokens[0].split(offsets.diff().tolist())
            assert (offsets.dtype, microbatch["max_seqlen"].tolist()) == (torch.int32, [max(map(len, parts))])
            assert positions[0].tolist() == [position for part in parts for position in range(len(part))]
            assert all(any(set(part.tolist()) <= set(each) for each in [[0], *corpus.DOCUMENTS]) for part in parts)
    assert sorted(found) == corpus.targets_under_the_ban()


def test_an_iterator_made_before_the_groups_is_refused():
    with pytest.raises(riffle.RecipeError, match="initialize_model_parallel"):
        riffle.megatron.DataIterator("tokens.yaml", 2)


def test_what_would_give_other_samples_than_megatron_expects_is_refused(alone):
    with pytest.raises(riffle.RecipeError, match="Add `pack"):
        next(riffle.megatron.DataIterator("data", 2))
    with pytest.raises(riffle.RecipeError, match="single_source"):
        riffle.megatron.DataIterator("tokens.yaml", 2, consumed_samples=4, single_source=True)


def test_the_public_names_are_pinned():
    assert unpinned("riffle.megatron") == set()
