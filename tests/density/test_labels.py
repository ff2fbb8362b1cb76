"""What `predict` and `crossval` may see of their target in a series, against enumeration."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with
from scipy import stats

STEP, WORD = np.array([[0.9, 0.1], [0.25, 0.75]]), np.array([[0.7, 0.3], [0.2, 0.8]])
CHAIN = f"time t; var tag[t] : bit; P(tag[1]) = [0.6, 0.4]; P(tag[t] | tag[t-1]) = {STEP.tolist()}\n"
TAGGER = CHAIN + f"var word[t] : bit; P(word[t] | tag[t]) = {WORD.tolist()}\n"
WORDS, TAGS, SOME = [1, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 0], [0, None, None, 1, 1, None]
PATHS = np.array(list(product((0, 1), repeat=6)))
CHANCES = np.array([0.6, 0.4])[PATHS[:, 0]] * STEP[PATHS[:, :-1], PATHS[:, 1:]].prod(axis=1)


def weights(words=(), tags=(), without=None, until=6):
    """Of each path, given the cells that are not None."""
    found = CHANCES.copy()
    for at, word in enumerate(words[:until]):
        found *= WORD[PATHS[:, at], word]
    for at, tag in enumerate(tags[:until]):
        found *= tag is None or at == without or PATHS[:, at] == tag
    return found / found.sum()


def smoothed(words=(), tags=()):
    return [weights(words, tags, at) @ PATHS[:, at] for at in range(6)]


def column(model, call, name="P(tag=1)", **data):
    return session_with(model, d=data).run(call).data.column(name)


@pytest.mark.parametrize("tags", [TAGS, SOME])
@pytest.mark.parametrize("is_filter", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_a_filled_cell_sees_no_label_and_an_empty_one_sees_the_rest(tags, is_filter, own):
    seen = [tags if own or tag is None else () for tag in tags]
    expected = [weights(WORDS, seen[at], at, at + 1 if is_filter else 6) @ PATHS[:, at] for at in range(6)]
    call = f"predict(d, tag, filter = {is_filter:d}, own = {own:d})"
    assert_allclose(column(TAGGER, call, word=WORDS, tag=tags), expected)


@pytest.mark.usefixtures("every_row_engine")
def test_labelled_and_unlabelled_series_get_the_same_answers():
    data = {"word": WORDS * 2, "tag": TAGS + [None] * 6, "id": [1] * 6 + [2] * 6}
    assert_allclose(column(TAGGER, "predict(d, tag)", **data), smoothed(WORDS) * 2)
    best = PATHS[weights(WORDS).argmax()].tolist()
    assert column(TAGGER, "predict(d, tag, path = true)", "tag_predicted", **data) == best * 2 != TAGS * 2


def test_a_path_never_copies_a_cell():
    free, bound = (PATHS[weights(WORDS, tags).argmax()] for tags in ((), SOME))
    found = column(TAGGER, "predict(d, tag, path = true)", "tag_predicted", word=WORDS, tag=SOME)
    assert found == [(bound if tag is None else free)[at] for at, tag in enumerate(SOME)]
    odd = [0, 0, 1, 0, 0, 0]
    found = column(TAGGER, "predict(d, tag, path = true, own = true)", "tag_predicted", word=WORDS, tag=odd)
    assert found == np.round(smoothed(WORDS, odd)).tolist() != odd
    assert column(CHAIN, "predict(d, tag, path = true)", "tag_predicted", tag=odd) == [0] * 6


def test_a_lone_series_goes_by_its_other_steps():
    assert_allclose(column(TAGGER, "predict(d, tag)", tag=TAGS), smoothed(tags=TAGS))


LAST = "var last[t] : bit; P(last[1]) = [1, 0]; last[t] := tag[t-1]\n"
FLIP = "var flip[t] : bit; flip[t] := 1 - tag[t]\n"
COPIES = {"last": [0, *TAGS[:-1]], "flip": [1 - tag for tag in TAGS]}


def test_what_is_computed_from_the_target_is_hidden_with_it():
    model, data = TAGGER + LAST + FLIP, {"word": WORDS, "tag": TAGS, **COPIES}
    assert_allclose(column(model, "predict(d, tag)", **data), smoothed(WORDS))
    assert_allclose(column(model, "predict(d, tag, own = true)", **data), smoothed(WORDS, TAGS))
    assert_allclose(column(CHAIN + LAST, "predict(d, tag)", tag=TAGS, last=COPIES["last"]), smoothed(tags=TAGS))
    assert_allclose(column(model, "predict(d, tag)", **data | {"tag": [None] * 6}), TAGS)


def test_a_definition_with_an_unobserved_input_is_a_measurement():
    model = CHAIN + "latent slip[t] : bit; var word[t], other[t] : bit; P(other[t] = 1) = 0.5\n"
    model += "P(slip[t] = 1 | tag[t]) = [0.3, 0.2]; word[t] := slip[t] != tag[t]"
    assert_allclose(column(model, "predict(d, tag)", word=WORDS, tag=TAGS, other=WORDS), smoothed(WORDS))


def test_several_targets_are_hidden_together_unless_nothing_else_is_shown():
    model = TAGGER + "var chunk[t] : bit; P(chunk[t] = 1 | tag[t]) = [0.01, 0.99]"
    assert_allclose(column(model, "predict(d, tag, chunk)", word=WORDS, tag=TAGS, chunk=TAGS), smoothed(WORDS))
    assert_allclose(column(TAGGER, "predict(d, tag, word)", word=WORDS, tag=TAGS), smoothed(WORDS))


def test_a_real_target():
    model, y = TAGGER + "var y[t] : real; P(y[t] | tag[t]) = normal(3 * tag[t], sd = 1)", [0.1, None, 0.4, 3.2, 2.5, -1]
    expected = 3 * np.array(smoothed(WORDS))
    joint = weights(WORDS) * np.prod([stats.norm.pdf(y[at] - 3 * PATHS[:, at]) for at in (0, 2, 3, 4, 5)], axis=0)
    expected[1] = 3 * joint @ PATHS[:, 1] / joint.sum()
    assert_allclose(column(model, "predict(d, y)", "y_predicted", word=WORDS, y=y), expected)


def test_a_target_outside_time():
    model = f"time t; var g, word[t], echo[t] : bit; P(g = 1) = 0.3; P(word[t] | g) = {WORD.tolist()}; echo[t] := g"
    joint = np.array([0.7, 0.3]) * WORD[:, WORDS].prod(axis=1)
    found = column(model, "predict(d, g)", "P(g=1)", word=WORDS, g=[None, 0] + [None] * 4, echo=[0] * 6)
    assert_allclose(found, joint[1] / joint.sum())


def test_crossval_scores_what_the_words_alone_give():
    session = session_with(TAGGER + FLIP + "let d = sample(12, steps = 6)")
    words, tags = (np.reshape(session.run(f"d.{name}").value, (12, 6)) for name in ("word", "tag"))
    expected = np.mean([np.round(smoothed(own.tolist())) for own in words] == tags)
    assert session.run("crossval(d, folds = 3, target = tag).accuracy").value == pytest.approx(expected)
