"""The Read protocol against a plain model of a client and a server. Nothing here has a socket."""

import random
from collections import deque
from itertools import product

import pytest

from riffle import RecipeError
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.read.protocol import Gather, Need, ReadProtocol, Send, Terms

REQUESTS = {
    "open": pb.Request(open=pb.Open()),
    "start": pb.Request(start=pb.Start()),
    "fetch": pb.Request(fetch=pb.Fetch(indexes=[9])),
    "ack": pb.Request(ack=pb.Ack(spans=1)),
    "empty": pb.Request(),
}
TERMS = Terms(replica=7, depth=3, overlap=True, slots=(), fetchable=10)


def after_opened(request, terms=TERMS):
    protocol = ReadProtocol()
    protocol.receive(REQUESTS["open"])
    protocol.next_event()
    protocol.opened(terms)
    protocol.receive(request)
    protocol.next_event()
    return protocol


@pytest.mark.parametrize("seed", range(40))
def test_spans_keep_their_order_their_credit_and_their_slots_however_events_interleave(seed):
    chance = random.Random(seed)
    depth, spare, overlap, shares = chance.randint(1, 4), chance.randint(0, 2), seed % 2 == 0, seed % 5 != 0
    most_kept = spare + (seed % 3 == 0)  # some clients keep more than they may
    terms = Terms(7, depth, overlap, range(0, (depth + spare) * 4096, 4096), 0)
    protocol = after_opened(pb.Request(start=pb.Start(shared_memory=shares)), terms)
    memory = {}  # the span that lies in each slot
    to_client, to_server = deque(), deque()
    kept = {}  # by slot, the spans that the client still reads there
    gathering, begun, sent, taken, acknowledged = None, 0, 0, 0, 0

    for _ in range(600):
        match chance.choice(["server", "server", "client", "network"]):
            case "server":
                match protocol.next_event():
                    case Gather(slot):
                        assert gathering is None, "one span is gathered at a time"
                        assert overlap or begun == sent, "large spans are held one at a time"
                        assert begun - acknowledged < depth, "credit"
                        assert (slot is not None) == shares or (shares and most_kept > spare), "a slot is always free"
                        gathering, memory[slot], begun = (begun, slot), begun, begun + 1
                    case Need.SPAN:
                        protocol.gathered(gathering)
                        gathering = None
                    case Send(span):
                        assert span[0] == sent, "order"
                        assert not overlap or gathering or begun - acknowledged == depth, "gathering overlaps sending"
                        to_client.append(span)
                        sent += 1
                    case event:
                        assert event is Need.REQUEST
                        assert sent - acknowledged == depth, "the server waits only when it has no credit"
            case "client" if to_client and chance.random() < 0.8:
                count = chance.randint(1, len(to_client))
                kept = {slot: span for slot, span in kept.items() if chance.random() < 0.7}
                for span, slot in (to_client.popleft() for _ in range(count)):
                    if slot is not None and len(kept) < most_kept and chance.random() < 0.7:
                        kept[slot] = span
                to_server.append(pb.Ack(spans=count, kept=list(kept)))
                taken += count
            case "client":
                to_server.append(pb.Ack(step=taken))  # it has no `kept`, and must free nothing
            case "network" if to_server:
                for ack in (to_server.popleft() for _ in range(chance.randint(1, len(to_server)))):
                    assert protocol.receive(pb.Request(ack=ack)) == ack.spans
                    acknowledged += ack.spans
        in_use = [*to_client, *((span, slot) for slot, span in kept.items())]
        assert all(slot is None or memory[slot] == span for span, slot in in_use), "a slot in use was written"
    assert taken > 10


@pytest.mark.parametrize("seed", range(10))
def test_acknowledging_what_was_never_sent_buys_no_credit(seed):
    chance, protocol = random.Random(seed), after_opened(REQUESTS["start"])
    begun = sent = acknowledged = 0
    for _ in range(200):
        if chance.random() < 0.2:
            acknowledged += protocol.receive(pb.Request(ack=pb.Ack(spans=chance.choice([1, 5, 2**32 - 1]))))
        event = protocol.next_event()
        begun, sent = begun + isinstance(event, Gather), sent + isinstance(event, Send)
        if event is Need.SPAN:
            protocol.gathered("span")
        assert acknowledged <= sent
        assert begun <= acknowledged + TERMS.depth
    assert sent > TERMS.depth


@pytest.mark.parametrize("early", [False, True])
def test_just_the_orders_of_requests_that_the_proto_gives_are_accepted(early):
    """`early` sends all requests before the server has answered any."""

    def is_right(names):
        rest = [name for name in names[1:] if name != "ack"]
        return names[0] == "open" and (rest == ["start"] or set(rest) <= {"fetch"})

    def requests_passed_on(names):
        protocol, found = ReadProtocol(), []
        for some in [names] if early else [[name] for name in names]:
            for name in some:
                protocol.receive(REQUESTS[name])
            while not isinstance(event := protocol.next_event(), Need):
                if isinstance(event, pb.Open):
                    assert protocol.next_event() is Need.REQUEST, "nothing happens before Opened"
                    protocol.opened(TERMS)
                if not isinstance(event, Gather):
                    found.append(type(event).__name__.lower())
        return found

    for names in product(REQUESTS, repeat=4):
        if is_right(names):
            assert requests_passed_on(names) == [name for name in names if name != "ack"]
        else:
            with pytest.raises(RecipeError):
                requests_passed_on(names)


@pytest.mark.parametrize(
    "message",
    [
        pb.Request(start=pb.Start(replicas=[1, 2])),
        pb.Request(start=pb.Start(replicas=range(2000))),
        pb.Request(start=pb.Start(skip=1 << 20)),
        pb.Request(fetch=pb.Fetch()),
        pb.Request(fetch=pb.Fetch(indexes=[0, TERMS.fetchable])),
    ],
)
def test_a_request_outside_the_terms_is_refused(message):
    with pytest.raises(RecipeError):
        after_opened(message)


def test_once_gives_one_span_whatever_is_acknowledged():
    protocol = after_opened(pb.Request(start=pb.Start(once=True)))
    assert [protocol.next_event(), protocol.next_event()] == [Gather(None), Need.SPAN]
    protocol.gathered("span")
    assert protocol.next_event() == Send("span")
    protocol.receive(REQUESTS["ack"])
    assert protocol.next_event() is Need.REQUEST


def test_fetches_that_pile_up_pause_the_reading_until_one_is_answered():
    protocol = after_opened(REQUESTS["fetch"])
    for _ in range(2):
        assert not protocol.is_paused
        protocol.receive(REQUESTS["fetch"])
    assert protocol.is_paused
    protocol.next_event()
    assert not protocol.is_paused
