import copy
import random

import pytest

from thinwire.operators.alerts import timeline
from thinwire.operators.alerts.latches import Episode
from thinwire.operators.alerts.rules import (
    CLEAR,
    NEITHER,
    QUIET,
    RAISE,
    UNKNOWN,
    Holds,
    Limits,
    Rule,
    Rules,
)
from thinwire.operators.alerts.timeline import Timeline

HOP = 10
MARKS = {"-": CLEAR, "~": NEITHER, "X": RAISE, "?": UNKNOWN}


class Pages(dict):
    def reaching(self, time_ns):
        return copy.deepcopy(self.get(min((it for it in self if it > time_ns), default=None)))

    def put(self, page):
        self[page.stop_ns] = copy.deepcopy(page)


class Listener(dict):
    """Keeps the latest change of each episode, as a reader of the topic does."""

    def hear(self, changes):
        for episode, withdrawn in changes:
            if withdrawn:
                del self[episode[:4]]
            else:
                assert self.get(episode[:4]) != episode, "told twice"
                self[episode[:4]] = episode
        return self

    def in_ticks(self):
        return {(*it[:3], it[3] // HOP, it[4] and it[4] // HOP) for it in self.values()}


def rules(hold=3, clear=2, unknown=3, quiet=None, name="hot"):
    holds = {name: Holds(hold * HOP, clear * HOP, unknown * HOP)}
    holds |= dict.fromkeys(QUIET if quiet else (), Holds((quiet or 0) * HOP, 0, unknown * HOP))
    return Rules((Rule(name, "prediction", Limits()),), holds, HOP, {"a_x": "a"})


def tick(at, mark, revision=1, missing=(), lacking=()):
    return at * HOP, (at + 1) * HOP, revision, (bytes([mark]), missing, lacking)


def play(site, text, first=0, revision=1):
    """A space is a tick with no prediction."""
    for at, letter in enumerate(text, first):
        if letter != " ":
            site.add(tick(at, MARKS[letter], revision))


@pytest.mark.parametrize(
    ("text", "firing", "unknown"),
    [
        ("XX-XX-", [], []),
        ("-XXX", [(3, None)], []),
        ("XXX-X--X", [(2, 6)], []),
        ("XXX~~~~-~--", [(2, 10)], []),
        ("XX~X", [], []),
        ("X?X  X", [(5, None)], []),
        ("XX???X", [], [(4, 5)]),
        ("XXX??????", [(2, None)], [(5, None)]),
        ("XXX-  ?  -X", [(2, None)], [(6, 9)]),
        ("XXX-??-", [(2, 6)], []),
    ],
)
def test_what_raises_holds_and_clears_an_alert(text, firing, unknown):
    play(site := Timeline(rules(), Pages()), text)
    expected = {("hot", "", "firing", *it) for it in firing}
    expected |= {("hot", "", "unknown", *it) for it in unknown}
    assert Listener().hear(site.settle()).in_ticks() == expected


def test_a_quiet_site_is_raised_while_overdue_and_withdrawn_when_its_backlog_comes():
    site, heard = Timeline(rules(quiet=5), Pages()), Listener()
    play(site, "XXX")
    assert heard.hear(site.settle(9 * HOP)).in_ticks() == {
        ("hot", "", "firing", 2, None),
        ("hot", "", "unknown", 5, None),
        ("quiet_site", "", "firing", 7, None),
    }
    assert site.settle(20 * HOP) == []
    play(site, "X" * 20, 3)
    assert heard.hear(site.settle()).in_ticks() == {("hot", "", "firing", 2, None)}


def test_a_quiet_channel_is_not_cleared_by_its_whole_device_going_quiet():
    site = Timeline(rules(quiet=4), Pages())
    for at in range(13):
        lacks = {"lacking": ("a_x",)} if at < 6 else {"missing": ("a",)} if at < 12 else {}
        site.add(tick(at, CLEAR, **lacks))
    assert Listener().hear(site.settle()).in_ticks() == {
        ("quiet_channel", "a_x", "firing", 3, 12),
        ("quiet_channel", "a_x", "unknown", 8, 12),
        ("quiet_device", "a", "firing", 9, 12),
    }


def test_a_changed_rule_keeps_its_alert_and_a_removed_one_ends_it():
    site, heard = Timeline(rules(), pages := Pages()), Listener()
    play(site, "XXXX")
    heard.hear(site.settle())
    site = Timeline(rules(hold=9, clear=4), pages, site.lasting)
    assert site.carry_on() == []
    play(site, "-------", 0, revision=2)
    assert site.settle() == []
    site = Timeline(rules(name="other"), pages, site.lasting)
    assert heard.hear(site.carry_on()).in_ticks() == {("hot", "", "firing", 2, 7)}


def slow_and_obvious(marks, hold, clear, unknown):
    episodes, raised, lost, run, lacked = [], None, None, 0, 0
    for at in range(min(marks), max(marks) + 1):
        if (mark := marks.get(at, UNKNOWN)) == UNKNOWN:
            if (lacked := lacked + 1) == unknown:
                lost, run = at, 0
            continue
        if lost is not None:
            episodes.append(("unknown", lost, at))
        lost, lacked = None, 0
        run = run + 1 if mark == (RAISE if raised is None else CLEAR) else 0
        if raised is None and run == hold:
            raised, run = at, 0
        elif raised is not None and run == clear:
            episodes.append(("firing", raised, at))
            raised, run = None, 0
    episodes += [
        it for it in (("firing", raised, None), ("unknown", lost, None)) if it[1] is not None
    ]
    return {("hot", "", *it) for it in episodes}


@pytest.mark.parametrize("seed", range(60))
def test_order_duplicates_batching_and_restarts_change_nothing(seed, monkeypatch):
    monkeypatch.setattr(timeline, "STRETCHES_A_PAGE", 2)
    chance = random.Random(seed)
    holds = [chance.randint(1, 5) for _ in range(3)]
    given, stretches, best = rules(*holds, quiet=3), [], {}
    for _ in range(60):
        start, length = chance.randrange(150), chance.randint(1, 7)
        lacks = chance.choice([((), ()), ((), ()), (("a",), ()), ((), ("a_x",))])
        rank = chance.randrange(3), (bytes([chance.choice([0, 0, 1, 2, 2, 3])]), *lacks)
        stretches.append((start * HOP, (start + length) * HOP, *rank))
        best |= {at: max(best.get(at, rank), rank) for at in range(start, start + length)}

    in_order = Timeline(given, Pages())
    for at, rank in sorted(best.items()):
        in_order.add((at * HOP, (at + 1) * HOP, *rank))
    expected = Listener().hear(in_order.settle())
    marks = {at: verdict[0][0] for at, (_, verdict) in best.items()}
    assert {it for it in expected.in_ticks() if it[0] == "hot"} == slow_and_obvious(marks, *holds)

    site, heard = Timeline(given, pages := Pages()), Listener()
    for stretch in chance.sample(stretches * 2, 120):
        site.add(stretch)
        if chance.random() < 0.3:
            heard.hear(site.settle(chance.choice([0, 9 * HOP])))
            site = Timeline(given, pages, map(Episode._make, site.lasting))
    assert heard.hear(site.settle()) == expected
    assert len(pages) > 3
    for stretch in stretches:
        site.add(stretch)
    assert not site.has_news
