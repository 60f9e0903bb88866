"""The outbox, receipts and clock of exported C, against the bridge's own far end."""

import json
import random
from functools import cache

import numpy as np
import pytest

from benchmarks.firmware.boards import Board, Bridge, Status, Stopped
from tests import sensors
from tests.firmware.twins import START_MS, built, c_frames, python_frames, rough, said, steady
from thinwire.edge.rollout.generations import ALWAYS
from thinwire.operators.frames.header import HOLDS, frame_id, peek, with_generation
from thinwire.transport import receipts
from thinwire.transport.far_end import CALL

FIRST_TICK = START_MS // 40
VALUES = sensors.rows().select(sensors.channels("a")).to_numpy().T


@cache
def bundle():
    return sensors.bundle(max_delay="200ms", receipts="1s")


@cache
def expected():
    readings = steady(bundle().parts["a"], VALUES)
    return said(bundle(), "a", python_frames(bundle(), "a", readings))


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    return built(bundle(), "a", tmp_path_factory.mktemp("firmware"))


class Rig:
    """A board that takes a reading each tick, a bridge, and the link between them."""

    def __init__(self, board):
        self.board, self.bridge = board, Bridge(1)
        self.unix_ms, self.most_bytes = START_MS, 200
        self.up = self.down = lambda messages: messages
        board.now_ms = 2**32 - 3000  # It wraps in every test.

    def begin(self, **flash):
        status = self.board.begin_in_flash(**flash)
        self.board.set_time(self.unix_ms)
        return status

    def wait(self, ms):
        self.unix_ms += ms
        self.board.now_ms += ms

    def exchange(self):
        sent = self.up(self.board.frames(self.most_bytes))
        for receipt in self.down(self.bridge.answer(sent, self.unix_ms / 1000)):
            self.board.receipt(receipt)

    def run(self, ticks):
        for _ in range(ticks):
            self.board.read(VALUES[:, (self.unix_ms - START_MS) // 40 % VALUES.shape[1]])
            self.exchange()
            self.wait(40)

    def cut(self):
        self.up = self.down = lambda messages: []

    def mend(self):
        self.up = self.down = lambda messages: messages

    def drain(self):
        """Return the ticks that have arrived, counted from the first. All are Python's."""
        self.board.flush()
        for _ in range(2000):
            self.exchange()
            if self.board.is_drained():
                arrived = said(bundle(), "a", self.bridge.frames)
                assert all(expected()[tick] == own for tick, own in arrived.items())
                return sorted(tick - FIRST_TICK for tick in arrived)
            self.wait(200)
        raise AssertionError("the outbox does not drain")


@pytest.fixture
def rig(firmware, tmp_path):
    with Board(firmware, tmp_path) as board:
        yield Rig(board)


def test_frames_go_in_runs_with_short_headers_and_few_receipts(rig):
    rig.begin(pages=32)
    rig.run(1000)
    assert rig.drain() == list(range(1000))
    assert len(rig.bridge.frames) == 200
    assert len(rig.bridge.receipts) == 8
    assert sum(map(len, rig.bridge.messages)) < sum(map(len, rig.bridge.frames)) - 4 * 200


def test_a_far_end_that_takes_no_runs_gets_plain_frames(rig):
    rig.bridge = Bridge(1, takes_runs=False)
    rig.begin()
    rig.run(300)
    assert rig.drain() == list(range(300))
    assert [it for it in rig.bridge.messages if len(it) > 2] == rig.bridge.frames
    assert len(rig.bridge.frames) == 60


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_lost_on_a_link_that_drops_repeats_reorders_and_narrows(rig, seed):
    chance = random.Random(seed)

    def spoilt(messages):
        rig.most_bytes = chance.choice([19, 22, 200])
        passed = [it for it in messages for _ in range(chance.choice([0, 1, 1, 1, 1, 1, 1, 2]))]
        return passed[::-1] if chance.random() < 0.1 else passed

    rig.up = rig.down = spoilt
    rig.begin(pages=32)
    rig.run(500)
    assert rig.drain() == list(range(500))


def test_a_bridge_that_starts_again_calls_and_gets_what_it_missed_at_once(rig):
    rig.begin()
    rig.run(30)
    rig.cut()
    rig.run(30)
    rig.bridge.far_end = Bridge(1).far_end
    rig.board.receipt(CALL)
    rig.bridge.serve(rig.board, rig.unix_ms / 1000)
    assert len(said(bundle(), "a", rig.bridge.frames)) == 55


def test_a_dead_link_gets_few_probes_and_a_new_connection_the_backlog_at_once(rig):
    probes = []
    rig.up = lambda messages: probes.extend(messages) or []
    rig.begin(pages=32)
    rig.run(1000)
    assert 2 <= len(probes) <= 4
    rig.board.connected()
    rig.bridge.serve(rig.board, rig.unix_ms / 1000)
    assert len(said(bundle(), "a", rig.bridge.frames)) == 995


def test_frames_are_cut_to_any_budget_and_only_the_last_piece_holds(tmp_path):
    slow = sensors.bundle(send="on_change", heartbeat="4s")
    readings, firmware = rough(slow.parts["a"], VALUES[:, :500]), built(slow, "a", tmp_path)
    whole = python_frames(slow, "a", readings)

    def holding(frames):
        return [it.stop for it in map(peek, frames) if it.flags & HOLDS]

    header = (firmware.library / "src/thinwire_model.h").read_text().split()
    for most_bytes in (int(header[header.index("TW_LEAST_FRAME_BYTES") + 1]), 27, 40):
        pieces = c_frames(firmware, readings, tmp_path, most_bytes)
        assert len(pieces) > len(whole)
        assert said(slow, "a", pieces) == said(slow, "a", whole)
        assert holding(pieces) == holding(whole)


def test_frames_of_a_rollout_carry_its_generation_and_the_site_can_be_told(tmp_path):
    firmware = built(bundle(), "a", tmp_path, generation=300)
    readings = rough(bundle().parts["a"], VALUES[:, :500])
    marked = [with_generation(300, it) for it in python_frames(bundle(), "a", readings)]
    assert c_frames(firmware, readings, tmp_path) == marked
    header = (firmware.library / "src/thinwire_model.h").read_text()
    assert 'TW_HAS_TOPIC(site) "simulated/" site "/a/has"' in header
    message = json.loads(header.partition("#define TW_HAS ")[2].splitlines()[0])
    assert json.loads(message)["runs"] == [[300, ALWAYS]]


def test_a_budget_that_holds_no_tick_is_an_error_and_loses_nothing(rig):
    rig.begin()
    rig.most_bytes = 0
    rig.run(20)
    assert {rig.board.frame(most_bytes) for most_bytes in range(12)} == {Status.TOO_SMALL}
    rig.most_bytes = 200
    assert rig.drain() == list(range(20))


def test_no_damaged_receipt_breaks_it_or_releases_a_frame_that_has_not_arrived(rig):
    chance, seen = random.Random(0), [CALL]

    def damaged(receipt):
        at = chance.randrange(len(receipt))
        return chance.choice(
            [
                receipt[:at],
                receipt + chance.randbytes(chance.choice([1, 6, 7, 13, 3000])),
                receipt[:at] + chance.randbytes(1) + receipt[at + 1 :],
                receipt[:at] + bytes([receipt[at] ^ 1 << chance.randrange(8)]) + receipt[at + 1 :],
                receipt[:6] + chance.randbytes(chance.randrange(40)),
                receipt[:12] + bytes([chance.choice([0, 2, 33, 255])]) + receipt[13:],
            ]
        )

    def down(sent):
        seen.extend(sent)
        return [damaged(chance.choice(seen[-3:])) for _ in range(12)] + sent

    rig.up = lambda messages: [it for it in messages if chance.random() < 0.8]
    rig.down = down
    rig.begin(pages=32)
    rig.run(800)
    assert rig.drain() == list(range(800))
    assert rig.board.counts()["bad_receipts"] > 1000


def test_a_receipt_of_release_0_1_0_keeps_a_frame_that_it_would_drop(rig):
    rig.begin()
    rig.board.read([1, np.nan, 2])
    rig.board.flush()
    (frame,) = rig.board.frames()
    rig.board.receipt(receipts.write_list(0, 0, [frame_id(frame)])[:-6])
    assert not rig.board.is_drained()
    rig.board.receipt(receipts.write_ranges(0, 0, [receipts.Range(frame_id(frame))]))
    assert rig.board.is_drained()


@pytest.mark.parametrize("write_bytes", [1, 8, 32])
def test_a_power_cut_in_any_write_or_erase_loses_only_the_ticks_in_hand(rig, write_bytes):
    chance, at_risk = random.Random(write_bytes), set()
    flash = {"page_bytes": 256, "pages": 24, "write_bytes": write_bytes}
    for _ in range(30):
        rig.cut() if chance.random() < 0.3 else rig.mend()
        assert rig.begin(**flash) == Status.OK
        rig.board.cut_power_after(chance.randrange(900))
        with pytest.raises(Stopped):
            rig.run(1000)
        tick = (rig.unix_ms - START_MS) // 40
        at_risk |= {tick - 1, tick}
        rig.wait(40)
        rig.board.reset()
    rig.mend()
    rig.begin(**flash)
    assert set(rig.drain()) >= set(range(tick)) - at_risk
    assert tick > 6 * len(at_risk) / write_bytes**0.5


def test_after_a_reset_nothing_confirmed_is_sent_again_and_no_tick_is_made_twice(rig):
    rig.begin()
    rig.run(100)
    rig.drain()
    rig.board.reset()
    rig.unix_ms -= 400
    rig.bridge = Bridge(1)
    rig.begin()
    assert rig.board.is_drained()
    rig.run(20)
    assert rig.drain() == list(range(100, 110))
    assert rig.board.counts()["ticks_repeated"] == 10


def test_an_outbox_in_ram_outlasts_a_new_start(rig):
    rig.board.begin_in_memory(4000)
    rig.board.set_time(rig.unix_ms)
    rig.cut()
    rig.run(53)
    rig.board.begin_in_memory(4000)
    rig.mend()
    assert rig.drain() == list(range(52))


def test_a_full_outbox_drops_the_oldest_ticks_and_counts_them(rig):
    rig.begin(page_bytes=256, pages=4)
    rig.cut()
    rig.run(500)
    rig.mend()
    arrived = rig.drain()
    assert len(arrived) > 30
    assert arrived == list(range(rig.board.counts()["ticks_lost"], 500))


def test_a_damaged_slot_is_counted_and_a_failed_read_loses_nothing(rig):
    rig.begin()
    rig.cut()
    rig.run(40)
    with (rig.board.folder / "flash").open("r+b") as flash:
        flash.seek(16 + 16 * 12 + 10)
        flash.write(b"\xaa\xaa")
    rig.mend()
    for number in range(1, 12):
        rig.board.connected()
        rig.board.fail_read(number)
        assert Status.STORAGE in [rig.board.frame(), rig.board.frame()] or number > 10
        rig.board.fail_read(0)
    assert rig.drain() == [it for it in range(40) if it != 12]
    assert rig.board.counts()["ticks_lost"] == 1


def test_another_model_says_what_it_found_and_leaves_it_until_its_first_reading(rig, tmp_path):
    other = built(sensors.bundle(kind="linear"), "b", tmp_path)
    rig.begin()
    rig.cut()
    rig.run(31)
    with Board(other, tmp_path) as new:
        assert new.begin_in_flash() == Status.LOST
        assert new.counts()["ticks_lost"] == 30
        assert new.frames() == [b"\xf1\0"]
    rig.mend()
    assert rig.drain() == list(range(31))
    with Board(other, tmp_path) as new:
        assert new.begin_in_flash() == Status.OK
        new.set_time(START_MS)
        new.read([1, 2, 3])
        new.flush()
        new.reset()
        assert new.begin_in_flash() == Status.OK
        assert [peek(it).stop for it in new.frames()] == [FIRST_TICK + 1]


def clock_error_ms(rig):
    rig.board.read([1, 2, 3])
    rig.board.flush()
    rig.bridge.serve(rig.board, rig.unix_ms / 1000)
    return (peek(rig.bridge.frames[-1]).stop - 1) * 40 - rig.unix_ms


def test_a_board_with_no_clock_takes_the_time_from_receipts_and_follows_it(rig):
    rig.board.begin_in_flash()
    assert rig.board.read([1, 2, 3]) == Status.NO_TIME
    rig.bridge.serve(rig.board, rig.unix_ms / 1000)
    for _ in range(100):
        rig.wait(61_370)
        rig.board.now_ms -= 60  # A thousand parts in a million, so six seconds in all.
        assert abs(clock_error_ms(rig)) <= 1100
    rig.unix_ms += 3_600_000
    clock_error_ms(rig)
    rig.wait(1000)
    assert abs(clock_error_ms(rig)) <= 600


def test_one_receipt_with_a_wild_time_does_not_move_the_clock(rig):
    rig.board.begin_in_flash()
    for wild_s in (2**31, 5, 1_900_000_000):
        rig.wait(5000)
        rig.board.read([1, 2, 3])
        rig.board.flush()
        for receipt in rig.bridge.answer(rig.board.frames(), rig.unix_ms / 1000):
            rig.board.receipt(receipt[:1] + wild_s.to_bytes(4, "little") + receipt[5:])
        rig.bridge.serve(rig.board, rig.unix_ms / 1000)
        rig.wait(5000)
        assert abs(clock_error_ms(rig)) <= 600


def test_channels_can_be_read_one_by_one_and_ticks_close_by_the_clock(rig):
    rig.begin()
    for row in range(5):
        for channel in (2, 0, 1):
            assert rig.board.read_one(channel, VALUES[channel, row]) == Status.OK
        rig.wait(40)
    assert not rig.board.frames()
    rig.wait(1000)
    assert said(bundle(), "a", rig.board.frames()) == dict(list(expected().items())[:5])
    rig.wait(-1100)
    assert rig.board.read([1, 2, 3]) == Status.LATE


def test_mistaken_arguments_are_refused(rig):
    board = rig.board
    assert {board.read([1, 2, 3]), board.frame(), board.flush()} == {Status.BAD_ARGUMENT}
    assert board.begin_in_memory(100) == board.read([1, 2, 3]) == Status.BAD_ARGUMENT
    for flash in ({"pages": 1}, {"write_bytes": 3}, {"write_bytes": 0}, {"page_bytes": 8}):
        assert board.begin_in_flash(**flash) == Status.BAD_ARGUMENT
    assert board.begin_in_memory() == Status.OK
    refused = [board.set_time(START_MS // 1000), board.read_one(3, 1), board.unavailable(-1)]
    assert set(refused) == {Status.BAD_ARGUMENT}
