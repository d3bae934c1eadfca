import riffle
from riffle._transport.call import Call
from tests.editing.data import write_source
from tests.promises.checkers import take


def test_spans_are_short_only_while_the_loop_reweights_often(tmp_path, monkeypatch, private_server):
    recipe = {"sources": [write_source(tmp_path / name, [50]) for name in "ab"], "epoch": "endless"}
    asked, start = [], Call.start
    monkeypatch.setattr(Call, "start", lambda call, message: asked.append(message.span_steps) or start(call, message))
    with riffle.Stream(recipe, 4) as stream:
        for step in range(6):
            stream.reweight({"ab"[step % 2]: 1})
            assert [set(batch.source) for batch in take(stream, 1)] == [{"ab"[step % 2]}]
        checkpoint, later = stream.checkpoint(), [batch["id"].tolist() for batch in take(stream, 40)]
    assert asked[0] == asked[-1] > 1 and asked[1:-1] == [1] * 5
    with riffle.Stream(recipe, 4, resume=checkpoint) as stream:
        assert [batch["id"].tolist() for batch in take(stream, 40)] == later
