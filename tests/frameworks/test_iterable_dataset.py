import multiprocessing

import pytest
import torch.utils.data
from torchdata.stateful_dataloader import StatefulDataLoader

import riffle
from riffle.torch import IterableDataset
from tests.frameworks.rows import ids, unbroken

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


def stock(stream, kind=torch.utils.data.DataLoader, **options):
    return kind(IterableDataset(stream), batch_size=None, **options)


@pytest.fixture(autouse=True)
def _no_workers_left():
    """A loop that raises leaves its workers to the garbage collector, which would wait seconds for each."""
    others = set(multiprocessing.active_children())
    yield
    for worker in set(multiprocessing.active_children()) - others:
        worker.terminate()
        worker.join(30)


@pytest.mark.parametrize("options", [{}, {"num_workers": 3, "persistent_workers": True}])
def test_each_loop_is_a_new_epoch_where_the_loader_can_advance(rows, options):
    recipe = rows(45)
    loader = stock(riffle.Stream(recipe, 10), **options)
    assert len(loader) == 5
    assert ids(loader) + ids(loader) + ids(loader) == unbroken(recipe, 10, 15)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loop_that_would_repeat_the_last_raises(rows, method):
    recipe = rows(45)
    stream = riffle.Stream(recipe, 10)
    loader = stock(stream, num_workers=1, multiprocessing_context=method)
    assert ids(loader) == unbroken(recipe, 10, 5)
    with pytest.raises(riffle.RiffleError, match="would repeat the last one"):
        ids(loader.dataset)
    with pytest.raises(riffle.CheckpointError, match="does not know their place"):
        loader.dataset.state_dict()
    if method == "fork":
        with pytest.raises(riffle.RiffleError, match=r"Use riffle\.torch\.DataLoader"):
            ids(loader)
        stream.seek(0)
        assert ids(loader) == unbroken(recipe, 10, 5)


def test_a_loop_that_would_lose_prefetched_batches_raises(rows):
    loader = stock(riffle.Stream(rows(500), 10), num_workers=2, persistent_workers=True)
    ids(loader, 2)
    with pytest.raises(riffle.RiffleError, match="left early"):
        ids(loader)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_evaluation_may_repeat(rows, persistent):
    stream = riffle.Stream(rows(25), 10, evaluation=True)
    whole = ids(stream)
    loader = stock(stream, num_workers=2, persistent_workers=persistent)
    assert [ids(loader), ids(loader, 1), ids(loader)] == [whole, whole[:1], whole]


@pytest.mark.parametrize("options", [{}, {"num_workers": 3, "persistent_workers": True}])
def test_a_stateful_data_loader_resumes_from_every_step(rows, options):
    def fresh():
        return stock(riffle.Stream(recipe, 10), StatefulDataLoader, **options)

    recipe, states = rows(45), []
    expected, loader = unbroken(recipe, 10, 20), fresh()
    states.append((0, loader.state_dict()))
    for epoch in range(2):
        states += [(5 * epoch + step, loader.state_dict()) for step, _ in enumerate(loader, 1)]
        states.append((5 * epoch + 5, loader.state_dict()))
    for step, state in states[:9]:
        loader = fresh()
        loader.load_state_dict(state)
        seen = ids(loader) + ids(loader)
        assert len(seen) >= 5
        assert seen == expected[step : step + len(seen)], f"after step {step}"


def test_a_stateful_data_loader_whose_workers_end_does_not_fall_back_to_the_start(rows):
    recipe = rows(45)
    loader = stock(riffle.Stream(recipe, 10), StatefulDataLoader, num_workers=2)
    ids(loader, 3)
    state = loader.state_dict()
    loader = stock(riffle.Stream(recipe, 10), StatefulDataLoader, num_workers=2)
    loader.load_state_dict(state)
    assert ids(loader) == unbroken(recipe, 10, 5)[3:]
    with pytest.raises(riffle.RiffleError, match="would repeat"):
        ids(loader)

    loader = stock(riffle.Stream(recipe, 5), StatefulDataLoader, num_workers=2)
    loader.load_state_dict(state)
    with pytest.raises(riffle.CheckpointError, match="same number of workers and global batch size"):
        ids(loader)


def test_a_bare_stream_in_a_worker_is_refused(rows):
    class Bare(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(stream)

    stream = riffle.Stream(rows(20), 10)
    with pytest.raises(riffle.RiffleError, match="same batches"):
        ids(torch.utils.data.DataLoader(Bare(), batch_size=None, num_workers=1))


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "num_workers": 1, "persistent_workers": True}])
def test_a_loader_that_would_batch_the_batches_is_refused(rows, kind, options):
    stream = riffle.Stream(rows(20), 10)
    with pytest.raises(riffle.RecipeError, match="batch_size=None"):
        ids(kind(IterableDataset(stream, riffle.Batch.torch), **options))
    assert stream.step == 0


def test_a_dataset_that_takes_the_batches_apart_may_be_batched_again(rows):
    class Samples(IterableDataset):
        def __iter__(self):
            return (row for batch in super().__iter__() for row in batch.rows())

    recipe = rows(20)
    assert ids(torch.utils.data.DataLoader(Samples(riffle.Stream(recipe, 10)), 4)) == unbroken(recipe, 4, 5)


@pytest.mark.parametrize(
    ("epoch", "options"),
    [(20, {}), (20, {"batch_size": None}), (20, {"num_workers": 1}), ("endless", {}), ("endless", {"shuffle": True})],
)
def test_a_bare_stream_as_the_dataset_names_the_loader_to_use(rows, epoch, options):
    with pytest.raises(TypeError, match=r"use riffle\.torch\.DataLoader"):
        ids(torch.utils.data.DataLoader(riffle.Stream(rows(20, epoch=epoch), 10), **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_catches_a_transform_s_error_goes_on_with_the_next_batch(rows, workers):
    recipe = rows(50)
    dataset = IterableDataset(riffle.Stream(recipe, 10), lambda batch: batch if batch.step else 1 / 0)
    loop = iter(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers))
    with pytest.raises(ZeroDivisionError, match="at step 0"):
        next(loop)
    assert ids(loop) == unbroken(recipe, 10, 5)[1:]
