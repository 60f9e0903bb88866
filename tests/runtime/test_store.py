"""State on disks that are full or damaged."""

import random
from contextlib import closing

import pytest

from thinwire.runtime.counters import Counters
from thinwire.runtime.monitor import problems
from thinwire.runtime.salvage import open_mended
from thinwire.runtime.store import DamagedState, DiskError, Store

PAGE = 4096
FRAMES = {n: (f"p/site/n{n % 3}", random.Random(n).randbytes(100)) for n in range(1, 1001)}


@pytest.fixture
def path(tmp_path):
    with closing(Store(tmp_path / "outbox.db")) as store, store.transaction():
        store.db.executemany(
            "INSERT INTO frames VALUES (?, ?, ?)", [(n, *it) for n, it in FRAMES.items()]
        )
        store.put("positions", {"file": 7})
    return tmp_path / "outbox.db"


def mended(path):
    with closing(open_mended(path, counters := Counters())) as store:
        assert store.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        frames = {n: tuple(rest) for n, *rest in store.db.execute("SELECT * FROM frames")}
        return frames, store.get("positions"), counters


def test_whichever_page_is_zeroed_the_rest_is_used_and_any_loss_is_counted(path):
    whole, kept = path.read_bytes(), []
    for at in range(0, len(whole), PAGE):
        path.write_bytes(damaged := whole[:at] + bytes(PAGE) + whole[at + PAGE :])
        frames, positions, counters = mended(path)
        assert frames.items() <= FRAMES.items()
        lacking = len(FRAMES) - len(frames) + (positions is None)
        assert bool(counters.lost) == bool(problems(counters))
        assert counters.lost["damaged"] >= lacking or at == 0
        assert counters.lost or not lacking
        assert path.with_name("outbox.db.damaged").read_bytes() == damaged
        kept.append(len(frames))
    # Only the first page, and the root of the frames, stand for more than themselves.
    assert sorted(kept)[2] >= len(FRAMES) - PAGE // 100


def test_a_file_that_was_cut_short_gives_its_beginning(path):
    path.write_bytes(path.read_bytes()[: 20 * PAGE + 100])
    frames, positions, counters = mended(path)
    assert len(frames) > 200
    assert positions == {"file": 7}
    assert counters.lost
    assert not mended(path)[2].lost


def test_a_sound_file_is_left_alone(path):
    assert mended(path)[:2] == (FRAMES, {"file": 7})
    assert not path.with_name("outbox.db.damaged").exists()


def test_damage_that_nobody_asked_to_mend_is_one_line_with_the_file_s_name(path):
    with closing(Store(path)) as store:
        store.db.execute("UPDATE named SET value = x'8005ff'")
        with pytest.raises(DamagedState, match=r"outbox\.db: .* move its folder away"):
            store.get("positions")
    path.write_bytes(bytes(range(256)) * 64)
    with pytest.raises(DamagedState, match=r"outbox\.db: this state is damaged"):
        Store(path)


def test_a_full_disk_is_one_line_and_undoes_the_transaction(path):
    def write(store):
        with store.transaction():
            store.put("positions", {"file": 8})
            store.put("large", bytes(100_000))

    with closing(Store(path)) as store:
        store.db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(DiskError, match=r"outbox\.db: the disk is full\. Free"):
            write(store)
        assert store.get("positions") == {"file": 7}
