"""What the text means: layout, expressions, declarations, templates and evidence."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lark import Lark
from numpy.testing import assert_allclose

import pgmlang
from pgmlang.syntax.parser import grammar, is_unfinished

RAIN = "var Rain, Wet : {yes, no}; P(Rain) = [0.2, 0.8]; P(Wet = yes | Rain) = {yes: 0.9, no: 0.1}\n"


def test_the_grammar_has_no_conflicts():
    assert Lark(grammar(), parser="lalr", lexer="basic", strict=True).parse("1 + 2").data == "show"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3 - 4 / 2", 5),
        ("-2 ^ 2", -4),
        ("2 ^ 3 ^ 2", 512),
        ("2 ^ -1", 0.5),
        ("[-7 % 3, 7 % -3]", [2, -2]),
        ("1..1 + 2", [1, 2, 3]),
        ("3..2", []),
        ("not 1 < 2 or 2 in 1..3 and 5 not in {1, 5}", False),
        ("if 1 > 2 then 1 else if 2 > 1 then 2 else 3", 2),
        ("true + true", 2),
        ("[1, 2] * 2 + [10, 20]", [12, 24]),
        ("[[1, 2], [3, 4]] @ [1, 10]", [21, 43]),
        ("[1, 10] @ [[1, 2], [3, 4]]", [31, 42]),
        ("[[1, 2], [3, 4]][2, 1]", 3),
        ("[[1, 2], [3, 4]][_, 2]", [2, 4]),
        ("[5, 6, 7][2..3]", [6, 7]),
        ("[10 * i + j for i in 1..3, j in 1..i where i != j]", [21, 31, 32]),
        ("[[i * j for j in 1..i] for i in 1..2]", [[1], [2, 4]]),
        ("[if i % 2 == 0 then -i else i for i in 1..4]", [1, -2, 3, -4]),
        ("[sum([j for j in 1..i]) for i in [3, 1, 2]]", [6, 1, 3]),
        ("[i for i in 1..3 where i > 1 and [5, 0][i - 1] > 0]", [2]),
        (
            "[min(3, 1, 2), max([3, 1, 2]), sum([]), size([[1, 2, 3], [4, 5, 6]]), size([[1, 2, 3]], 2)]",
            [1, 3, 0, 6, 3],
        ),
        ("softmax([1000, 1000])", [0.5, 0.5]),
        (
            "[sigmoid(0), sigmoid(-1000), abs(-2), sqrt(9), exp(0), log(1), tanh(0), sin(0), cos(0)]",
            [0.5, 0, 2, 3, 1, 0, 0, 0, 1],
        ),
        ("noisy_or(0.5, 0.5, leak = 0.5)", 0.875),
        ('"12" == 12', True),
        ('"b" in ["a", "b"]', True),
        ("{a: 1, b: {c: [1, 2]}}.b.c[2]", 2),
        ("1 +\n  2  # a comment\n", 3),
        ("if 1 < 2\n\n  then 1\n  else 2", 1),
        ("[i\n for i in 1..3\n where i != 2]", [1, 3]),
        ("const a = 1; const `b c` = 2;; a + `b c`", 3),
        ("const iffy = 1; const format = 2; const _x = 3; iffy + format + _x", 6),
        ("const किताब = 1; const cafe\u0301 = 2; किताब + caf\u00e9", 3),
        (" + ".join(["1"] * 5000), 5000),
        ("(" * 2000 + "1" + ")" * 2000, 1),
    ],
    ids=lambda text: str(text)[:40],
)
def test_expression(text, expected, value):
    found = value(text)
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize("text", ["-" + " -" * 600 + "1", "[" * 600 + "1" + "]" * 600, "1" + " ^ 1" * 50000])
def test_deep_nesting_is_refused(text, refusal):
    assert "limit" in refusal(text)


def test_a_long_else_if_chain(value):
    chain = " else ".join(f"if A == {i} then {i % 3}" for i in range(1, 400))
    assert_allclose(value(f"var A : 1..400; var B : 0..2; P(A) = 1 / 400; B := {chain} else 0; P(B = 0)"), 134 / 400)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("P(A) = [0.5,", True), ("P(A | B) = {\n a: 1", True), ("1 +", True), ("if a then b", True), ("A ->", True),
     ("template t() {", True), ("P(A)", False), ("", False), ("P(A))", False), ("var 1 +", True), ("a b (", False)],
)  # fmt: skip
def test_unfinished_input(text, expected):
    assert is_unfinished(text) == expected


@pytest.mark.parametrize(
    "table",
    [
        "P(C | A, B) = [[[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]], [[0.4, 0.6], [0.4, 0.6], [0.4, 0.6]]]",
        "P(C = on | B, A) = [[0.1, 0.6], [0.2, 0.6], [0.3, 0.6]]",
        "P(C = off | A, B) = {b, _: 0.4, a, 3: 0.7, a, 1: 0.9, _, _: 0.8}",
        'P(C | A, B) = {\n a, 1: {on: 0.1, off: 0.9}; "a", "2": [0.8, 0.2],\n a, 3:\n [0.7, 0.3]\n\n _, _: [0.4, 0.6]\n}',
        "P(C = on | A, B) = {a: {1: 0.1, 2: 0.2, 3: 0.3}, b: {_: 0.6}}",
        "P(C = on | A, B) = {a, _: B / 10; b, {1, 2, 3}: 0.6}",
        "P(C = on | A, B) = if a == A then B / 10 else 0.6",
        "P(C | A, B) = if A != a then {on: 0.6, off: 0.4} else [1 - B / 10, B / 10]",
        "const T = [[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]]; P(C | A, B) = if A in {a} then T[B] else [0.4, 0.6]",
        "P(C | A, B) = abs((C == off) - (if A == a then [0.1, 0.2, 0.3][B] else 0.6))",
        "const r = {off: 0.4, on: 0.6}; P(C | A, B) = if A == b then r else softmax([log(10 - B), log(B)])",
        "P(C = on | A, B) = noisy_or((A == a) * B / 10, 0.6 * (A == b))",
        "P(C = on | A, B) = 1 * noisy_or((A == a) * B / 10, 0.6 * (A == b))",
        "A, B -> C; P(C | B, A) = {_, b: [0.4002, 0.6003]; _, a: [1 - B / 10, B / 10]}",
    ],
)
def test_every_form_of_a_table(table, value):
    model = "var A : {a, b}; var B : 1..3; var C : {off, on}; P(A) = [0.3, 0.7]; P(B) = [0.2, 0.3, 0.5]\n"
    found = value(f"{model}{table}\nP(C = on | A, B)")
    assert_allclose([list(row.values()) for row in found.values()], [[0.1, 0.2, 0.3], [0.6] * 3])


@pytest.mark.parametrize(
    "energy",
    [
        "energy -h @ W @ v - sum(c * v)",
        "energy -(h @ (W @ v) + v @ c)",
        "energy -W[i, j] * h[i] * v[j] for i in 1..2, j in 1..3; energy -c[j] * v[j] for j in 1..3",
        "energy -v[j] * (c[j] + sum([W[i, j] * h[i] for i in 1..2])) for j in 1..3",
        "energy -sum([sum([W[i, j] * h[i] * v[j] for j in 1..3]) for i in 1..2]) - c @ v",
        "factor(h[i], v[j]) = exp(W[i, j] * h[i] * v[j]) for i in 1..2, j in 1..3; factor(v) = 1 * exp(c @ v)",
        "template pair(a, b, w) { energy -w * a * b }\nuse pair(h[i], v[j], W[i, j]) for i in 1..2, j in 1..3\nenergy -c @ v",
    ],
)
def test_every_spelling_of_an_energy(energy, value):
    model = "var h[2] : spin; var v[3] : bit; const W = [[2, -1, 0.5], [-0.5, 1, 1.5]]; const c = [0, 0.3, -0.4]\n"
    hidden = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    fields = hidden @ [[2, -1, 0.5], [-0.5, 1, 1.5]] + [0, 0.3, -0.4]
    assert_allclose(value(f"{model}{energy}\nlogZ()"), np.log((1 + np.exp(fields)).prod(axis=1).sum()))


def expressions(depth):
    leaves = st.sampled_from(["i", "2", "x[i]", "x[1]", "x[4 - i]", "y", "w[i]", "w[y]", "x[y]"])
    if depth == 0:
        return leaves
    inner = expressions(depth - 1)
    forms = st.sampled_from([
        "({} + {} - {})", "({} * ({} - {}))", "(if {} > 1 then {} else {})", "max({}, {}, {})", "[{}, {}, {}][i]",
        "sum([{} * j + {} for j in 1..i]) / (1 + abs({}))", "sum([{}, {}] * {})", "({} == {} or {} < 0)",
    ])  # fmt: skip
    return st.one_of(leaves, st.builds(str.format, forms, inner, inner, inner))


@given(expressions(3))
def test_a_loop_equals_its_rounds_written_out_and_a_split_sum_equals_its_table(expression):
    model = "var x[3] : spin; var y : 1..3; const w = [0.5, -1, 2]; factor(x, y) = 1\n"
    rounds = [f"[{expression} for i in [{i}]][1]" for i in (1, 2, 3)]
    programs = [
        f"energy {expression} / 50 for i in 1..3",
        f"energy sum([{expression} for i in 1..3]) / 50",
        "\n".join(f"factor(x, y) = exp(-{one} / 50)" for one in rounds),
    ]
    answers = [pgmlang.Session().run(f"{model}{program}\n[logZ(), expect(x @ w + y)]").value for program in programs]
    assert_allclose(answers, [answers[-1]] * 3, atol=1e-9)


def test_wide_sums_are_exact(value):
    model = "var x[100] : bit; P(x = 1) = 0.3; var n : 0..100; n := sum(x)\n"
    binomial = [math.comb(100, k) * 0.3**k * 0.7 ** (100 - k) for k in range(101)]
    assert_allclose(list(value(model + "P(n)").values()), binomial)
    assert_allclose(value(model + "P(sum(x) > 40)"), sum(binomial[41:]))
    assert_allclose(value(model + "P(x[7] = 1 | sum(x) == 60)"), 0.6)
    assert_allclose(value(model + "P(max(x) == 0)"), 0.7**100)
    assert_allclose(value(model + "expect([sum(x), (sum(x) - 30) ^ 2])"), [30, 21])
    assert_allclose(value(model + "argmax(x | n = 60).logP"), -math.log(math.comb(100, 60)))
    assert value(model + "[sum(sample(20 | sum(x) == 60).n), sum(sample(1 | n = 100)[1])]") == [1200, 200]


def test_wide_factors_and_energies_are_exact(value):
    assert_allclose(value("var x[60], y : bit; factor(x, y) = sum(x) <= 2; logZ()"), math.log(2 * (1 + 60 + 1770)))
    mean_field = sum(math.comb(50, k) * math.exp((2 * k - 50) ** 2 / 100) for k in range(51))
    assert_allclose(value("var s[50] : spin; energy -sum(s) ^ 2 / 100; logZ()"), math.log(mean_field))


def test_a_table_too_large_to_hold_answers_once_its_parents_are_seen(value):
    model = "var p[50], c : bit; P(p = 1) = 0.5; P(c = 1 | p) = sigmoid(sum([p[i] / i for i in 1..50]))\n"
    seen, logit = f"p = [_{', 1' * 49}]", sum(1 / i for i in range(2, 51))
    assert_allclose(value(f"{model}P(c = 1 | {seen})"), sum(0.5 / (1 + math.exp(-logit - p)) for p in (0, 1)))
    assert value(model + "P(p[1] = 1)") == 0.5


def test_noisy_or_keeps_both_tails(value):
    model = "var c[300], f : bit; P(c = 1) = 1; P(f = 1 | c) = noisy_or({} * c)\n"
    assert_allclose(value(model.format(0.99) + "logP(f = 0)"), 300 * math.log(0.01))
    assert_allclose(value(model.format(1e-30) + "P(f = 1)"), 3e-28)
    assert_allclose(value(model.format(0.5) + "argmax(all | f = 0).logP"), 0, atol=1e-9)


def test_a_sigmoid_keeps_its_complement(value):
    assert_allclose(value("var a, b : bit; P(a) = [0, 1]; P(b = 1 | a) = sigmoid(100 * a); logP(b = 0)"), -100)


def test_functions_give_states_by_name(value):
    model = """
        var n : 1..4; P(n) = [0.1, 0.2, 0.3, 0.4]
        var size : {many, 2, 1}; size := if n < 3 then n else many
        var copy : {1, 2, many, none}; copy := size
        var big : bit; big := size == many
        var pair[2] : bool; pair := [n > 1, big]
    """
    assert value(model + "P(copy)") == pytest.approx({"1": 0.1, "2": 0.2, "many": 0.7, "none": 0})
    assert value(model + "argmax(pair, big).assignment") == {"pair[1]": "true", "pair[2]": "true", "big": 1}
    assert (
        value(model + '[argmax(size).assignment.size == many, argmax(pair).assignment["pair[1]"] == true]')
        == [True] * 2
    )


def test_for_walks_lists_of_mixed_variables_and_every_site_of_a_grid(value):
    model = (
        "var A : bit; var B : 1..3; var s[2, 2] : bit; factor(v) = 1 + v for v in [A, B]; P(v = 1) = 0.25 for v in s\n"
    )
    assert_allclose(value(model + "[P(v = 1) for v in [A, B, s[2, 1]]]"), [2 / 3, 2 / 9, 0.25])


def test_a_state_may_share_a_name_where_nothing_else_could_be_meant(value):
    model = "var Leak : {Leak, none}; var Cause : {Flu, cold}; var Flu : bit; P(Leak) = {Leak: 0.1, none: 0.9}\n"
    assert_allclose(value(model + "P(Cause) = [0.3, 0.7]; [P(Leak = Leak), P(Cause = Flu)]"), [0.1, 0.3])


def test_templates_nest_shadow_the_library_and_take_defaults(value):
    model = """
        template ising(p, q = p / 2) { var toss : bit; P(toss = 1) = q }
        template two(p) {
          use ising(p) as a
          use ising(q = p, p = 0) as b
          var both : bool
          both := a.toss and b.toss
        }
        use two(0.4) as m
        use two(1)
    """
    assert_allclose(value(model + "[P(m.both = true), P(m.a.toss = 1), P(both = true)]"), [0.08, 0.2, 0.5])


def test_the_library(value):
    assert_allclose(value("var s[1, 3] : {r, g, b}; use potts(s, 1); logZ()"), math.log(3 * (math.e + 2) ** 2))
    assert_allclose(value("var s[1, 1] : 1..3; use potts(s, 1); logZ()"), math.log(3))
    assert_allclose(value("var s[2, 1] : spin; use ising(s, 0, [[1], [-2]]); expect(s)"), np.tanh([[1], [-2]]))


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("observe(Wet = yes); observe(Wet = no); P(Rain = yes)", 0.02 / 0.74),
        ("observe(Wet = yes); P(Rain = yes | Wet = no)", 0.02 / 0.74),
        ("observe(Wet = yes); P(Rain = yes | Wet = no); P(Rain = yes)", 0.18 / 0.26),
        ("observe(Wet ~ [5, 1]); observe(Wet ~ [1, 1]); P(Rain = yes)", 0.2),
        ("observe(Wet = yes, Rain = no); forget(Rain); P(Rain = yes)", 0.18 / 0.26),
        ("observe(Wet == Rain); forget(Rain); P(Wet = yes)", 0.26),
        ("observe(do(Rain = no)); observe(do(Rain = yes)); P(Wet = yes)", 0.9),
        ("observe([Rain, Wet] = [_, yes]); P(Rain = yes)", 0.18 / 0.26),
        ("observe(Wet = yes); P(Wet = no)", 0),
        ("P(Rain = Wet)", 0.9),
        ("let wet = P(Wet = yes); var Slip : bit; P(Slip = 1) = wet; P(Slip = 1)", 0.26),
        ("let same = Rain == Wet; P(same)", 0.9),
    ],
)
def test_evidence(statements, expected, value):
    assert_allclose(value(RAIN + statements), expected)


def test_a_free_table_is_an_error_only_where_it_is_needed(value, refusal):
    model = "var A, B, C : bit; P(B = 1 | A) = [0.1, 0.7]; B -> C\n"
    assert value(model + "[P(B = 1 | A = 1), P(B = 1 | A), P(B = 1 | do(A = 0))]") == [0.7, {"0": 0.1, "1": 0.7}, 0.1]
    for query in ("P(B)", "P(A | B = 1)", "logZ(A = 1)", "P(B | A = 1, C = 1)", "entropy(B | A)", "sample(1 | A = 1)"):
        assert "no values" in refusal(model + query)


def test_undirected_edges_need_no_factor_of_their_own_once_covered(value):
    assert_allclose(value("var A, B, C : bit; A -- B -- C; factor(A, B, C) = 2; logZ()"), math.log(16))


def test_a_file_is_checked_before_anything_runs(refusal):
    report = refusal(RAIN + "assert 1 > 2\nP(Rian)")
    assert "Rian" in report and "assertion" not in report


def test_samples_follow_the_seed():
    def heads(text, seed=0):
        return pgmlang.Session(seed=seed).run(f"var x[20] : bit; P(x = 1) = 0.5; {text}").value["head"]

    assert heads("sample(5)") == heads("explain(sample(5)); sample(5)") != heads("sample(5)", seed=1)
    assert heads("sample(5)") != heads("sample(5); sample(5)")
    assert heads("sample(5, seed = 7)") == heads("sample(5); sample(5) using exact(seed = 7)", seed=1)


WORDS = """
    var const let assert energy factor use template latent for in where if then else and or not all using _ P
    marginals observe do sum size expect sample argmax noisy_or ising x A i yes 0 1 2 0.5 "a" bit
    ( ( ) ) [ ] { } , , : ; | ~ = == < := -> -- .. . + - * / ^ @
""".split()


@given(st.lists(st.sampled_from(WORDS), max_size=14))
def test_any_words_give_a_result_or_an_error(words):
    session = pgmlang.Session()
    session.run("var A : {yes, no}; var x[2] : bit; P(A) = [0.5, 0.5]; P(x = 1) = 0.5")
    try:
        result = session.run(" ".join(words))
    except pgmlang.Error as error:
        assert error.span is not None
    else:
        assert result is None or "NaN" not in result.to_json()


def test_a_wide_condition_on_observed_variables(value, refusal):
    model = "var x[70] : bit; P(x) = 0.5\n"
    assert value(model + "[P(sum([x[i] * sqrt(i) for i in 1..70]) > k | x = 1) for k in [10, 1000]]") == [1, 0]
    assert "impossible" in refusal(model + "P(x[1] | x = 1, sum([x[i] * sqrt(i) for i in 1..70]) < 10)")
    assert value(model + "[entropy(x | x = 1), information(x[1..35], x[36..70] | x = 1)]") == [0, 0]


def test_rounding_does_not_decide_a_comparison(value):
    model = "var d[20] : 1..6; var s[20] : spin; P(d) = 1 / 6; P(s) = 0.5\n"
    assert_allclose(
        value(model + "[P(sum(d / 20) > 3.5), P(sum(0.1 * s) > 0)]"), value(model + "[P(sum(d) > 70), P(sum(s) > 0)]")
    )
    assert value("[0.1 + 0.2 == 0.3, 0.1 + 0.2 - 0.3 > 0, 10^15 + 1 > 10^15, 1e-300 > 0]") == [True, False, True, True]


def test_lookups_by_a_variable_and_guarded_conditions(value):
    model = "var a : 1..3; var b : {lo, hi}; P(a) = [0.2, 0.3, 0.5]; b := [lo, lo, hi][a]; const u = {hi: 5, lo: 1}\n"
    assert_allclose(value(model + "[expect(u[b]), P(a != 1 and 1 / (a - 1) > 0.7)]"), [3, 0.3])


def test_an_expression_cannot_double_without_end(refusal):
    assert "limit" in refusal("var A : bit; let e = A\n" + "let e = max(e, 1 - e)\n" * 40)
