import numpy as np
import pytest
from scipy.special import softmax

from thinwire.operators.models.output import Output, Scorer


@pytest.mark.parametrize("classes", [3, 19, 300])
def test_the_first_of_equal_scores_wins_and_batching_changes_no_bit(classes):
    scores = np.random.default_rng(0).normal(size=(classes, 600)).round().astype(np.float32)
    output = Output(tuple(range(classes)), "softmax", by_probability=True)
    whole = output.outcome(scores)
    np.testing.assert_array_equal(whole.prediction, scores.argmax(axis=0))
    np.testing.assert_allclose(whole.probabilities, softmax(scores, axis=0), rtol=1e-5)
    for tick in range(40):
        alone = output.outcome(scores[:, tick : tick + 1])
        np.testing.assert_array_equal(alone.probabilities[:, 0], whole.probabilities[:, tick])


def test_one_score_chooses_between_two_labels():
    output = Output(("off", "on"), "sigmoid")
    outcome = output.outcome(np.array([[-1e4, 0.0, 1e-300, 1e4]]))
    assert output.labels(outcome.prediction).tolist() == ["off", "off", "on", "on"]
    assert outcome.probabilities.tolist() == [[1, 0.5, 0.5, 0], [0, 0.5, 0.5, 1]]
    assert Output(("off", "on"), "margin").outcome(np.ones((1, 1))).probabilities is None


def scored(classes, *blocks):
    scorer = Scorer(Output(classes))
    for prediction, target, *categories in blocks:
        scorer.add(np.array(prediction), np.array(target, float), *categories)
    return scorer.result()


def test_a_score_is_gathered_over_blocks_and_skips_rows_without_a_target():
    assert scored(None, ([1.0, 5.0], [4, np.nan]), ([0.0], [3])) == {
        "metric": "rmse",
        "value": 3.0,
        "rows": 2,
        "reason": None,
    }
    texts = ("run", "sit")
    assert scored(("sit", "run"), ([0, 1], [1, 0], texts), ([0, 0], [1, 0], texts))["value"] == 0.75


@pytest.mark.parametrize(
    ("classes", "categories"),
    [((0, 1), None), ((False, True), None), (("0", "1"), None), ((False, True), ("False", "true"))],
)
def test_a_label_matches_however_the_recording_spells_it(classes, categories):
    assert scored(classes, ([0, 1, 1, 1], [0, 1, 1, 0], categories))["value"] == 0.75


@pytest.mark.parametrize(
    ("classes", "block", "reason"),
    [
        ((0, 1, 2), ([0, 1, 2], [1, 2, 3]), "the value 3, which is not one of the model's classes"),
        ((0, 1), ([0], [0], ("sit",)), '"sit", which is not one'),
        (None, ([0.0], [0], ("sit",)), "the target is text"),
        (None, ([0.0], [np.nan]), "no predicted row has a target"),
    ],
)
def test_a_target_that_is_not_what_the_model_predicts_gives_a_reason(classes, block, reason):
    result = scored(classes, block)
    assert result["value"] is None
    assert reason in result["reason"]
