import numpy as np

from thinwire.operators.features.channels import Channel, recode


def test_text_keeps_its_meaning_under_other_categories():
    old, new = Channel("wind", ("E", "N", "S")), Channel("wind", ("N", "S"))
    got = recode(np.array([0, 1, 2, 3, np.nan]), old, new)
    np.testing.assert_array_equal(got, [2, 0, 1, 2, np.nan])
    assert recode(np.array(2.0), old, new) == 1


def test_numbers_stay_and_are_never_taken_for_text():
    number = Channel("x")
    assert recode(np.array(1.5), number, number) == 1.5
    assert np.isnan(recode(np.array(1.0), number, Channel("x", ("a", "b"))))
