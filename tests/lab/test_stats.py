import random

import pytest

from thinkchat.lab.stats import case_interval, gain_interval


@pytest.mark.parametrize("values", [[11, 100, 401], [True, True, False]])
def test_repeats_of_the_same_reply_do_not_narrow_the_interval(values):
    once = case_interval([[value] for value in values])
    assert case_interval([[value] * 20 for value in values]) == pytest.approx(once)


def test_known_intervals():
    assert case_interval([[11], [100], [401]]) == (11, 401)
    assert case_interval([[True]] * 8 + [[False]] * 2) == pytest.approx((0.490, 0.943), abs=0.001)
    spread = case_interval([[value] for value in range(100)])
    assert spread == pytest.approx((49.5 - 5.66, 49.5 + 5.66), abs=0.5)


def test_all_right_or_all_wrong_is_not_certain():
    assert case_interval([[True] * 5] * 10) == pytest.approx((0.722, 1), abs=0.001)
    assert case_interval([[False] * 5] * 10) == pytest.approx((0, 0.278), abs=0.001)


def test_saving_no_tokens_is_not_taken_for_a_rate():
    assert case_interval([[0]] * 3) == (0, 0)


def test_agreement_on_few_cases_is_not_certainty():
    assert gain_interval([0] * 8) == pytest.approx((-0.196, 0.196))


def test_too_few_cases_have_no_interval():
    assert [case_interval(cases) for cases in ([], [[]], [[5, 7], []])] == [None] * 3


def test_the_interval_holds_the_true_rate_when_cases_differ():
    draw, held = random.Random(1), 0
    for _ in range(400):
        rates = [draw.choice((0.05, 0.95, 0.95, 0.95)) for _ in range(15)]
        low, high = case_interval([[draw.random() < rate for _ in range(5)] for rate in rates])
        held += low <= 0.725 <= high
    assert held >= 0.94 * 400
