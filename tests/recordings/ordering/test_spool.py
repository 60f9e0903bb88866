import random
from itertools import pairwise

import polars as pl
import pytest

from thinwire.recordings.ordering.spool import Spool, site_order


def frame_of(rows):
    return pl.DataFrame(rows, schema=["site", "time", "number"], orient="row")


@pytest.mark.parametrize("memory_bytes", [8000, 20_000, 1 << 20])
@pytest.mark.parametrize("presorted", [False, True])
def test_rows_come_back_as_a_stable_sort_gives_them(memory_bytes, presorted):
    pick = random.Random(memory_bytes)
    keys = [(pick.choice([1, 2, 10]), pick.randrange(-20, 100)) for _ in range(1500)]
    given = [(*key, number) for number, key in enumerate(sorted(keys) if presorted else keys)]
    with Spool(memory_bytes) as spool:
        for frame in frame_of([(f"s{site}", *rest) for site, *rest in given]).iter_slices(40):
            spool.add(frame)
        chunks = list(spool.sorted())
    assert pl.concat(chunks).rows() == [(f"s{site}", *rest) for site, *rest in sorted(given)]
    assert all(before.row(-1)[:2] != after.row(0)[:2] for before, after in pairwise(chunks))
    assert max(chunk.height for chunk in chunks) < max(memory_bytes / 10, 100)


def test_any_number_of_rows_may_share_one_time():
    given = [("s", 5, number) for number in range(2000)] + [("s", -1, 2000)]
    with Spool(8000) as spool:
        for frame in frame_of(given).iter_slices(200):
            spool.add(frame)
        assert pl.concat(spool.sorted()).rows() == sorted(given)


def test_an_empty_spool_yields_nothing():
    with Spool() as spool:
        spool.add(frame_of([]))
        assert list(spool.sorted()) == []


def test_sites_sort_as_people_count():
    sites = ["02", "2", "10", "9" * 5000, "a", "a2b", "a10", "b1"]
    assert sorted(set(sites), key=site_order) == sites
