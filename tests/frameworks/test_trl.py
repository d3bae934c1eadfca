"""Riffle's trainers beside TRL's own on the same conversations. Accelerate keeps its settings, so each test forks."""

import functools
import random

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

import riffle
from riffle.trl import DPOTrainer, SFTTrainer
from tests.frameworks.documents import llama
from tests.frameworks.processes import gathered, on_ranks, warnings
from tests.support.commands import write_rows

pytestmark = pytest.mark.usefixtures("private_server")
slow = pytest.mark.slow

WORDS = ["<end>", "user", "assistant", *(f"w{number}" for number in range(100))]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} <end> {% endgeneration %}{% else %}{{ turn.content }} <end> {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)


def turns(draws, *roles):
    return [{"role": role, "content": " ".join(draws.choices(WORDS[3:], k=draws.randint(1, 6)))} for role in roles]


def conversations(count):
    draws = random.Random(0)
    return [{"messages": turns(draws, *["user", "assistant"] * draws.randint(1, 2))} for _ in range(count)]


def pairs(count):
    draws, roles = random.Random(0), {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{name: turns(draws, role) for name, role in roles.items()} for _ in range(count)]


def recipe_of(folder, rows, **keys):
    tokenizer().save_pretrained(folder / "tokenizer")
    columns = {"chat": "messages"} if "messages" in rows[0] else {name: name for name in rows[0]}
    tokenize = {"tokenizer": str(folder / "tokenizer"), **columns}
    return {"sources": [str(write_rows(folder / f"{len(rows)}.jsonl", rows))], "tokenize": tokenize, **keys}


def trainer(kind, folder, data, eval_dataset=None, options=None, **settings):
    """It takes one step of plain gradient descent, so that the weights show the gradients."""
    is_dpo = issubclass(kind, trl.DPOTrainer)
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    plain |= {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}
    args = (trl.DPOConfig if is_dpo else trl.SFTConfig)(str(folder), **plain | settings)
    options = {"train_dataset": data, "eval_dataset": eval_dataset, "processing_class": tokenizer(), **(options or {})}
    if is_dpo:
        options["ref_model"] = llama()
        options["ref_model"].lm_head.weight.data *= 0.5  # or every pair would have the same loss
    return kind(llama(), args=args, **options)


def outcome(trainer):
    trainer.train()
    log = trainer.state.log_history[0]
    figures = {name: log[name] for name in log.keys() & {"loss", "rewards/margins", "logps/chosen"}}
    return figures | dict(trainer.model.state_dict())


def theirs(kind, folder, rows, **settings):
    """TRL alone, in one process, with all the rows in one batch."""

    def run():
        sizes = {f"per_device_{name}_batch_size": len(rows) for name in ("train", "eval")}
        own = trainer(kind, folder, data := datasets.Dataset.from_list(rows), **sizes | settings)
        torch.save((own.evaluate(data)["eval_loss"], outcome(own)), folder / "theirs.pt")

    assert on_ranks(1, run) == 0
    return torch.load(folder / "theirs.pt")


same = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 2])
def test_sft_takes_the_step_of_trl_s_own_trainer_packed_or_not(tmp_path, ranks):
    def run():
        logged = warnings()
        for keys in [{}, {"pack": {"length": 40, "method": "best_fit"}}, {"pack": {"length": 200, "shift": True}}]:
            train = riffle.Stream(recipe | keys, 8, last="pad")
            validation = riffle.Stream(recipe | keys, 8, evaluation=True)
            ours = trainer(SFTTrainer, tmp_path, train, validation, dataset_kwargs={"skip_prepare_dataset": bool(keys)})
            if ranks == 1:  # of several batches, the Trainer takes the mean of their means
                same(ours.evaluate()["eval_loss"], eval_loss)
            same(outcome(ours), expected)
        assert not logged

    recipe = recipe_of(tmp_path, rows := conversations(7))
    eval_loss, expected = theirs(trl.SFTTrainer, tmp_path, rows, assistant_only_loss=True)
    assert on_ranks(ranks, run) == 0


@pytest.mark.parametrize(
    ("count", "loss_type"), [(5, "sigmoid"), pytest.param(4, "ipo", marks=slow), pytest.param(1, "sft", marks=slow)]
)
def test_dpo_on_two_ranks_takes_the_step_of_trl_s_own_trainer(tmp_path, count, loss_type):
    def run():
        for last in ("short", "pad"):
            train, validation = (riffle.Stream(recipe, 4, last=last, evaluation=each) for each in (False, True))
            ours = trainer(DPOTrainer, tmp_path, train, {"own": validation}, loss_type=[loss_type])
            same(gathered(ours.evaluate()["eval_own_loss"]), [eval_loss] * 2)
            same(outcome(ours), expected)

    recipe = recipe_of(tmp_path, rows := pairs(count))
    eval_loss, expected = theirs(trl.DPOTrainer, tmp_path, rows, loss_type=[loss_type])
    assert on_ranks(2, run) == 0


@pytest.mark.parametrize("mode", ["keep_start", pytest.param("keep_end", marks=slow)])
@pytest.mark.parametrize("kind", [pytest.param(SFTTrainer, marks=slow), DPOTrainer])
def test_long_samples_are_cut_as_trl_cuts_them_with_a_warning(tmp_path, kind, mode):
    def run():
        logged = warnings()
        same(outcome(trainer(kind, tmp_path, riffle.Stream(recipe, 8), **settings)), expected)
        assert ["`max_length`" in record.getMessage() for record in logged] == [True]

    rows = conversations(8) if kind is SFTTrainer else pairs(8)
    recipe, settings = recipe_of(tmp_path, rows), {"max_length": 8, "truncation_mode": mode}  # some prompts fill it
    mask = {"assistant_only_loss": True} if kind is SFTTrainer else {}
    _, expected = theirs(kind._wrapped, tmp_path, rows, **settings | mask)
    assert on_ranks(1, run) == 0


def test_a_rank_whose_pairs_are_all_banned_adds_nothing_to_the_step(tmp_path):
    def run():
        ours = trainer(DPOTrainer, tmp_path, riffle.Stream(recipe, 2))
        same(outcome(ours), expected)

    recipe = recipe_of(tmp_path, rows := pairs(8), shuffle=False)
    recipe["sources"] = [{"name": "pairs", "path": recipe["sources"][0]}]
    recipe["ban"] = str(
        write_rows(tmp_path / "ban.jsonl", [{"source": "pairs", "shard": "8.jsonl", "row": 2, "rows": 2}])
    )
    _, expected = theirs(trl.DPOTrainer, tmp_path, rows[:2])
    assert on_ranks(2, run) == 0


def test_a_resumed_run_goes_on_with_the_next_batch_and_datasets_still_work(tmp_path):
    def run():
        for kind, rows in [(SFTTrainer, conversations(6)), (DPOTrainer, pairs(7))]:
            recipe, settings = recipe_of(tmp_path, rows), {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
            (unbroken := trainer(kind, tmp_path, riffle.Stream(recipe, 2), **settings)).train()
            resumed = trainer(kind, tmp_path, riffle.Stream(recipe, 2), dataloader_num_workers=1, **settings)
            resumed.train(str(tmp_path / "checkpoint-1"))
            same(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
            data = datasets.Dataset.from_list(rows)
            same(outcome(trainer(kind, tmp_path, data)), outcome(trainer(kind._wrapped, tmp_path, data)))

    assert on_ranks(1, run) == 0


def test_settings_that_a_stream_would_not_follow_are_refused(tmp_path):
    def run():
        stream = riffle.Stream(recipe_of(tmp_path, conversations(2)), 2)
        for kind, settings, message in [
            (SFTTrainer, {"packing": True}, "`packing`.*add `pack`"),
            (SFTTrainer, {"assistant_only_loss": True}, "`assistant_only_loss`.*chat"),
            (SFTTrainer, {"options": {"formatting_func": str}}, "`formatting_func`.*`template`"),
            (DPOTrainer, {"precompute_ref_log_probs": True}, "`precompute_ref_log_probs`"),
        ]:
            with pytest.raises(riffle.RecipeError, match=message):
                trainer(kind, tmp_path, stream, **settings)
        with pytest.raises(riffle.DataError, match="needs the column 'chosen_input_ids'"):
            trainer(DPOTrainer, tmp_path, stream).train()
        with pytest.raises(riffle.RecipeError, match="no predictions"):
            trainer(DPOTrainer, tmp_path, stream).predict(
                riffle.Stream(recipe_of(tmp_path, pairs(3)), 2, evaluation=True)
            )

    assert on_ranks(1, run) == 0
