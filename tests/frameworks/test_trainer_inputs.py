"""The Trainer on causal models. Accelerate keeps its settings for the life of a process, so each test forks."""

import itertools

import pytest
import torch
import transformers

import riffle
from riffle.hf import Trainer, causal_lm
from riffle.torch import IterableDataset
from tests.frameworks.architectures import flash_attention, tiny_model
from tests.frameworks.documents import LENGTH, VOCABULARY, documents_of, llama, loss_alone, write_documents
from tests.frameworks.processes import gathered, on_ranks, warnings

pytestmark = pytest.mark.usefixtures("private_server")
ALL = ("labels", "loss_mask", "attention_mask")


def trainer_for(folder, model, train=None, kind=Trainer, **settings):
    """It takes one step, which changes no weight."""
    names = settings.keys() & {"data_collator", "processing_class", "compute_loss_func"}
    options = {name: settings.pop(name) for name in names}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, max_steps=1, learning_rate=0, **quiet | settings)
    return kind(model, args, train_dataset=train, **options)


def first_loss(folder, model, recipe, transform=None, **settings):
    with riffle.Stream(recipe, 3) as stream:
        return trainer_for(folder, model, IterableDataset(stream, transform), **settings).train().training_loss


def first_documents(recipe, facts, steps=1, size=3, **options):
    with riffle.Stream(recipe, size, **options) as stream:
        return documents_of(itertools.islice(stream, steps), facts, recipe.get("pack", {}).get("shift"))


def right(model, recipe, facts, **options):
    return pytest.approx(loss_alone(model, first_documents(recipe, facts, **options)), rel=1e-5)


def folders(parent):
    for number in itertools.count():
        (parent / str(number)).mkdir()
        yield parent / str(number)


@pytest.mark.parametrize(
    "columns", [[(), ALL], pytest.param([(name,) for name in ALL], marks=pytest.mark.slow)], ids=["none or all", "each"]
)
def test_a_step_has_the_loss_of_its_documents_one_by_one(tmp_path, columns):
    def run():
        logged, tokenizers = warnings(), [None, transformers.ByT5Tokenizer()]
        for (recipe, facts), attention, tokenizer in itertools.product(recipes, ["eager", "sdpa"], tokenizers):
            model = llama(attention)
            loss = first_loss(tmp_path, model, recipe, gradient_accumulation_steps=2, processing_class=tokenizer)
            assert loss == right(model, recipe, facts, steps=2), (recipe, attention, tokenizer)
        # Alone, an attention_mask with zeros is packed but decides no loss_mask, which the stream points out.
        assert all("'attention_mask' is packed, but" in record.getMessage() for record in logged)
        assert bool(logged) == (("attention_mask",) in columns)

    cases = itertools.product(columns, ["concat", "best_fit"], [False, True])
    places = folders(tmp_path)
    recipes = [write_documents(next(places), stored, method=method, shift=shift) for stored, method, shift in cases]
    recipes.append(write_documents(next(places), ["labels", "loss_mask"], method="concat"))
    recipes.append(write_documents(next(places), ["loss_mask"]))
    assert on_ranks(1, run) == 0


def test_a_tokenizer_and_the_stock_collators_change_nothing(tmp_path):
    def run():
        tokenizer = transformers.ByT5Tokenizer()
        for options in [
            {"processing_class": tokenizer},
            {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)},
            {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)},
            {"data_collator": transformers.DataCollatorWithFlattening()},
            {"data_collator": transformers.DefaultDataCollator(), "remove_unused_columns": False},
            {"use_cache": True, "dataloader_num_workers": 1},
        ]:
            assert first_loss(tmp_path, model := llama(), recipe, **options) == right(model, recipe, facts), options

    recipe, facts = write_documents(tmp_path, ALL, shift=True)
    assert on_ranks(1, run) == 0


def test_two_ranks_count_the_tokens_of_both_and_no_filler(tmp_path):
    def run():
        for size in (4, 20):  # the second needs fillers
            stream = riffle.Stream(recipe, size, last="pad")
            loss = trainer_for(tmp_path, model := llama(), stream).train().training_loss
            documents = gathered(first_documents(recipe, facts, size=size, last="pad"))
            assert sum(gathered(loss)) / 2 == pytest.approx(loss_alone(model, documents[0] + documents[1]), rel=1e-5)

    recipe, facts = write_documents(tmp_path, ["loss_mask"], shift=True)
    assert on_ranks(2, run) == 0


def test_evaluation_and_prediction_keep_documents_apart_also_under_flash_attention(tmp_path):
    def check(model):
        assert first_loss(tmp_path, model, recipe) == right(llama(), recipe, facts)
        stream = riffle.Stream(recipe, 30, evaluation=True, last="pad")
        trainer = trainer_for(tmp_path, model)
        assert trainer.evaluate(stream)["eval_loss"] == right(llama(), recipe, facts, size=30, evaluation=True)
        predictions = torch.from_numpy(trainer.predict(stream).predictions)
        (batch,) = stream
        assert predictions.shape == (batch.valid.sum(), LENGTH, VOCABULARY)
        for row, logits in enumerate(predictions):
            last = batch["segment_ids"][row] == batch["segment_ids"][row].max()
            alone = llama()(torch.from_numpy(batch["input_ids"][row, last])[None]).logits[0]
            torch.testing.assert_close(logits[last], alone, atol=1e-4, rtol=1e-4)

    def run():
        check(model := llama())
        with flash_attention(model):
            check(model)

    recipe, facts = write_documents(tmp_path, ["loss_mask"], shift=True)
    assert on_ranks(1, run) == 0


def test_a_model_that_would_mix_documents_is_refused_and_the_advice_works(tmp_path):
    def run():
        model, logged = tiny_model("bloom"), warnings()
        model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
        with pytest.raises(riffle.RecipeError, match=r"BloomForCausalLM is not known.*Take `pack` out"):
            first_loss(tmp_path, model, recipe)
        unpacked = {"sources": recipe["sources"]}
        assert first_loss(tmp_path, model, unpacked, causal_lm) == right(model, unpacked, facts)
        alone = recipe | {"pack": {"length": 2, "method": "best_fit", "too_long": "truncate"}}
        assert first_loss(tmp_path, model, alone) == right(model, alone, facts)
        assert not logged
        first_loss(tmp_path, model, recipe, causal_lm)
        assert "may attend to each other: BloomForCausalLM" in logged.pop().getMessage()

    recipe, facts = write_documents(tmp_path, method="concat")
    assert on_ranks(1, run) == 0


def test_labels_are_shifted_once_or_refused(tmp_path):
    def run():
        with pytest.raises(riffle.RecipeError, match="predict two ahead"):
            first_loss(tmp_path, llama(), shifted, riffle.Batch.torch)
        assert first_loss(tmp_path, llama(), shifted, causal_lm) == right(llama(), shifted, facts)
        with pytest.raises(riffle.RecipeError, match=r"label smoothing.*Take `shift: true` out"):
            first_loss(tmp_path, llama(), shifted, label_smoothing_factor=1e-7)
        assert first_loss(tmp_path, llama(), recipe, label_smoothing_factor=1e-7) == right(llama(), recipe, facts)

        (tmp_path / "one.jsonl").write_text(f'{{"input_ids": {list(range(3, 52))}}}')
        one = {"sources": [{"path": str(tmp_path / "one.jsonl")}], "pack": {"length": 16}}
        bart = tiny_model("bart")
        with pytest.raises(riffle.RecipeError, match="Pack with `shift: true`"):
            trainer_for(tmp_path, bart).evaluate(riffle.Stream(one, 3, evaluation=True))
        one["pack"]["shift"] = True
        loss = trainer_for(tmp_path, bart).evaluate(riffle.Stream(one, 3, evaluation=True))["eval_loss"]
        parts = [list(range(start, start + 17)) for start in (3, 19, 35)]
        assert loss == pytest.approx(loss_alone(bart, [{"input_ids": part, "labels": part} for part in parts]))

    recipe, facts = write_documents(tmp_path, method="concat")
    shifted = recipe | {"pack": {"length": LENGTH, "shift": True}}
    assert on_ranks(1, run) == 0


def test_programs_that_handle_packing_themselves_keep_working(tmp_path):
    def by_hand(batch):
        labels = batch["input_ids"].masked_fill(~batch["loss_mask"] | (batch["position_ids"] == 0), -100)
        return {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"], "labels": labels}

    def collator(rows):
        return by_hand({name: torch.tensor([row[name] for row in rows]) for name in rows[0]})

    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, **options):
            assert inputs.keys() == {"input_ids", "position_ids", "segment_ids", "loss_mask"}
            return super().compute_loss(model, by_hand(inputs), **options)

    class Delegates(Trainer):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options)

    class OwnModel(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids, loss_mask):
            return super().forward(**by_hand(locals()))

    def of_shifted_labels(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels)

    def run():
        expected, logged = right(llama(), recipe, facts), warnings()
        assert first_loss(tmp_path, llama(), recipe, lambda batch: by_hand(batch.torch())) == expected
        assert first_loss(tmp_path, llama(), recipe, data_collator=collator, remove_unused_columns=False) == expected
        assert first_loss(tmp_path, llama(kind=OwnModel), recipe) == expected
        assert first_loss(tmp_path, llama(), recipe, kind=Delegates) == expected
        assert not logged
        assert first_loss(tmp_path, llama(), recipe, kind=OwnLoss, remove_unused_columns=False) == expected
        for options in [{"compute_loss_func": of_shifted_labels}, {"kind": Delegates}]:
            assert first_loss(tmp_path, llama(), shifted, **options) == right(llama(), shifted, facts)
            assert "If your loss shifts them again" in logged.pop().getMessage()

    recipe, facts = write_documents(tmp_path, ["loss_mask"], method="concat")
    shifted = recipe | {"pack": {"length": LENGTH, "shift": True}}
    assert on_ranks(1, run) == 0


def test_inputs_made_by_hand_that_drop_the_mask_or_mix_documents_get_a_warning(tmp_path):
    def warning(transform, model=None, **options):
        logged = warnings()
        first_loss(tmp_path, model or llama(), recipe, transform, **options)
        return " ".join(record.getMessage() for record in logged)

    def collator(rows):
        return transformers.default_data_collator(rows)

    def run():
        assert "removes `loss_mask`" in warning(None, data_collator=collator)
        assert "ignores `loss_mask`" in warning(riffle.Batch.torch)
        assert "`attention_mask`" in warning(lambda batch: causal_lm(batch) | {"attention_mask": torch.ones(3, LENGTH)})
        assert "use_cache=False" in warning(lambda batch: causal_lm(batch) | {"use_cache": True})
        with flash_attention(model := llama()):
            assert "flatten=True" in warning(causal_lm, model)
            assert warning(lambda batch: causal_lm(batch, flatten=True), model) == ""

    recipe, _ = write_documents(tmp_path, ["labels", "loss_mask"], method="concat")
    assert on_ranks(1, run) == 0
