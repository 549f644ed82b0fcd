import csv
import os
import pathlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_bmdp import pomdp
from tests.pomdp import brute_force
from tests.toys import assert_same

HEADER = "states: left right\nactions: wait jump\nobservations: dim lit\n"
TABLES = "T: * identity\nO: * uniform\n"
EVERY_FORM = """\
# Café: a disabled statement follows. T: * : * : * 1
values : cost   observations: dim lit
actions: 2      states: a b-1 c
discount: 9e-1
start exclude: b-1
T:* uniform
T: 0 : a   0.2 0.8
           0
T: 1 identity
T: 1 : c reset
T:1:1:1 0.25   T:1:b-1:a .75
O: 0  1 0  0.5 0.5  0 1
O: 1 : * uniform
O: 1 : c : dim 0.1   O: 1 : c : lit 0.9
R: * : * : * : * 1
R: 0 : a   10 20  30 40  50 60
R: 1 : * : c  -2 +4.
R: 1 : c : * : lit 0
R: * : b-1 : * : * 7
"""
SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
}
PUBLIC_DIRECTORY = pathlib.Path(os.environ.get("JAXRL_BMDP_POMDP_DIR", ""))
public = pytest.mark.skipif(not PUBLIC_DIRECTORY.name, reason="JAXRL_BMDP_POMDP_DIR is not set")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.pomdp"


def read_text(path, text):
    path.write_bytes(text.encode())
    return pomdp.read(path, horizon=3)


def test_every_form_is_read(path):
    model = read_text(path, EVERY_FORM)
    third = [1 / 3] * 3
    transitions = [[[0.2, 0.8, 0], third, third], [[1, 0, 0], [0.75, 0.25, 0], [0.5, 0, 0.5]]]
    emissions = [[[1, 0], [0.5, 0.5], [0, 1]], [[0.5, 0.5], [0.5, 0.5], [0.1, 0.9]]]
    costs = [[0.2 * 10 + 0.8 * 35, 7, 1], [1, 7, 0.5 * 0.5 + 0.5 * 0.1 * -2]]
    np.testing.assert_allclose(model.start, [0.5, 0, 0.5])
    np.testing.assert_allclose(model.transitions, [transitions])
    np.testing.assert_allclose(model.emissions, [emissions])
    np.testing.assert_allclose(-model.rewards, [costs])
    assert (model.discount, model.state_names, model.action_names) == (0.9, ("a", "b-1", "c"), ())


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
def test_the_way_a_file_was_saved_changes_nothing(path, change):
    assert_same(read_text(path, change(EVERY_FORM)), read_text(path, EVERY_FORM))


@pytest.mark.parametrize("change", [str.lower, str.upper, str.title])
def test_letter_case_changes_nothing(path, change):
    changed, clean = read_text(path, change(EVERY_FORM)), read_text(path, EVERY_FORM)
    assert_same(jax.tree.leaves(changed), jax.tree.leaves(clean))


def test_case_tells_names_apart_only_where_it_must(path):
    rest = "actions: 1 start: {} T: * identity"
    assert read_text(path, "states: up UP " + rest.format("UP")).start.tolist() == [0, 1]
    assert read_text(path, "states: up down " + rest.format("Down")).start.tolist() == [0, 1]
    assert read_text(path, "states: up Uniform " + rest.format("Uniform")).start.tolist() == [0, 1]
    with pytest.raises(pomdp.FormatError, match="line 1: 'Up' may be 'up' or 'UP'"):
        read_text(path, "states: up UP " + rest.format("Up"))


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", [0.5, 0.5]),
        ("start: uniform", [0.5, 0.5]),
        ("start: 0.25 0.75", [0.25, 0.75]),
        ("start: 1 0", [1, 0]),
        ("start: 1", [0, 1]),
        ("start: right", [0, 1]),
        ("start: left right", [0.5, 0.5]),
        ("start include: 0", [1, 0]),
    ],
)
def test_each_start(path, start, expected):
    assert read_text(path, f"{HEADER}{start}\n{TABLES}").start.tolist() == expected


def test_an_mdp_shows_its_state_and_has_shorter_rewards(path):
    text = "states: 2 actions: 3 T: * uniform R: 0 1 2 3 4 R: 1 : 0 5 7 R: 2 : * : 1 8"
    model = read_text(path, text)
    assert model.rewards.tolist() == [[[1.5, 3.5], [6, 0], [4, 4]]]
    assert pomdp.plan(model).value == pytest.approx(3 * (6 + 4) / 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file ends where 'states:'"),
        ("states: 2\nT: * identity", "line 2: expected 'actions:'"),
        ("states: a a", "line 1: states lists 'a' twice"),
        ("states: 0", "line 1: 0 states are declared"),
        ("values: profit", "line 1: values must be reward or cost"),
        ("states: 99999999999999999999", "line 1: .* give 1 to 1,048,576"),
        ("states: 60000 actions: 900", "54,000,000 pairs .* the limit is"),
        ("states: 60000 actions: 9 T: * uniform", "32,400,000,000 entries, and the limit is"),
        ("\ndiscount: 95", "line 2: discount must be from 0 to 1, but is 95"),
        ("discount: -0.1", "line 1: discount must be from 0 to 1"),
        (HEADER + TABLES + "T: 0 : 0 0.5 0.4", "line 6: .* sums to 0.9"),
        (HEADER + TABLES + "T: 0 : 0 0.500 0.490", "line 6: .* sums to 0.99"),
        (HEADER + TABLES + "T: 0 : 0 0.99 0", "line 6: .* sums to 0.99"),
        (HEADER + TABLES + "R: 0 : 0 : 0 : 0 - -5", "line 6: expected a number"),
        (HEADER + "start: 0.5 0.6", "line 4: start sums to 1.1"),
        (HEADER + "start exclude: *", "line 4: start leaves no state"),
        (HEADER + "T: * identity", "no statement sets the row 'O: wait : left'"),
        (HEADER + TABLES + "T: jump : left : right 1", "line 6: .*'T: jump : left' sums to 2"),
        (HEADER + TABLES + "T: fly identity", "line 6: 'fly' is not one of the actions"),
        (HEADER + TABLES + "T: 0 : 2 : 0 1", "line 6: '2' is not one of the states"),
        (HEADER + TABLES + "T: 0 : 0 1.5 -0.5", "line 6: the probability -0.5 is negative"),
        (HEADER + TABLES + "T: 0 : 0 0,5 0,5", "line 6: expected a number .* '0,5'"),
        (HEADER + TABLES + "T: 0 : 0 1\nT: 1 uniform", "line 6: expected 2 numbers, but found 1"),
        (HEADER + TABLES + "T: 0 : 0 1 0 0", "line 6: the number 0 is one too many"),
        (HEADER + TABLES + "T: 0 : 0 : 0 : 0 1", "line 6: 'T:' takes at most 3"),
        (HEADER + TABLES + "R: 0 : 0 : 0 : 0 1e999", "line 6: expected a number"),
        (HEADER + TABLES + "R: 0 1", "line 6: 'R:' needs at least an action and a state"),
        (HEADER + TABLES + "OO: 0 uniform", "line 6: unknown statement 'OO'"),
        (HEADER + TABLES + "start: left", "line 6: 'start' is out of order"),
    ],
)
def test_a_broken_file_gets_its_line_and_cause(path, text, message):
    with pytest.raises(pomdp.FormatError, match=message):
        read_text(path, text)


def test_a_comment_may_hold_any_bytes(path):
    comment = bytes(byte for byte in range(256) if byte not in b"\r\n")
    path.write_bytes(b"#" + comment + "\u2028\x85 x\n".encode() + EVERY_FORM.encode())
    assert_same(pomdp.read(path, horizon=3), read_text(path, EVERY_FORM))


@pytest.mark.parametrize(
    "row", ["0.33 " * 3, "0.167 " * 6, "0.14 " * 7, "3.3e-1 " * 3, "0.99 0.00 0.00", ".5 .25 .26"]
)
def test_rows_that_are_off_by_the_rounding_of_their_digits_are_rescaled(path, row):
    values = np.array(row.split(), float)
    model = read_text(path, f"states: {len(values)} actions: 1 start: {row} T: * : * {row}")
    np.testing.assert_allclose(
        [model.start, model.transitions[0, 0, 0]], [values / values.sum()] * 2
    )


@pytest.mark.parametrize(("kind", "sign"), [("rewards", 1), ("Costs", -1)])
def test_plural_values_and_detached_signs_are_read(path, kind, sign):
    model = read_text(path, f"values: {kind} {HEADER}{TABLES} R: 0 : 0 : * - 5 +\n1")
    assert model.rewards[0, 0].tolist() == [-2 * sign, 0]


def test_the_discount_is_the_files_unless_overridden(path):
    path.write_text(f"discount: 0.5 {HEADER}{TABLES} R: * : * : * : * 1")
    assert pomdp.plan(pomdp.read(path, horizon=3)).value == 1.75
    assert pomdp.plan(pomdp.read(path, horizon=3, discount=1)).value == 3
    assert pomdp.plan(pomdp.read(path)).value == pytest.approx(2)
    with pytest.raises(ValueError, match="pass horizon"):
        pomdp.read(path, discount=1)


@given(st.integers(0, 10_000))
def test_overlapping_rewards_resolve_as_in_a_dense_table(path, seed):
    model, rng = brute_force.make_random_model(seed, 1, symbols=3), np.random.default_rng(seed)
    pomdp.write(path, model, drop_first_observation=True)
    table, text = np.zeros((2, 3, 3, 3)), path.read_text() + "R: * : * : * : * 0\n"
    for value in range(rng.integers(12)):
        index = [rng.integers(size) if rng.random() < 0.4 else "*" for size in table.shape]
        table[tuple(slice(None) if each == "*" else each for each in index)] = value
        text += f"R: {' : '.join(map(str, index))} {value}\n"
    expected = np.einsum("ast,ato,asto->as", model.transitions[0], model.emissions[0], table)
    np.testing.assert_allclose(read_text(path, text).rewards[0], expected)


def test_wildcard_rewards_of_a_large_model_are_not_expanded(path):
    header = "states: 1000 actions: 2 observations: 1000 T: * uniform O: * uniform"
    model = read_text(path, f"{header} R: * : * : 0 : * 1000 R: 1 : 5 : * : 7 -1000")
    np.testing.assert_allclose(model.rewards[0, :, 5], [1, 0.999 - 1])


@given(st.integers(0, 10_000), st.integers(1, 3))
def test_writing_and_reading_back_keeps_every_bit(path, seed, states):
    model = brute_force.make_random_model(seed, horizon=1, states=states)
    model = model.replace(first_emissions=np.eye(2)[[0] * states], action_names=("t", "Start_1-a"))
    pomdp.write(path, model)
    back = pomdp.read(path, horizon=1)
    assert jax.tree.all(jax.tree.map(np.array_equal, back, model))


@given(st.integers(0, 10_000))
def test_a_model_that_changes_with_the_step_is_unrolled(path, seed):
    model = brute_force.make_random_model(seed)
    with pytest.raises(ValueError, match="drop_first_observation=True"):
        pomdp.write(path, model.replace(start=np.full(3, 1 / 3)))
    pomdp.write(path, model, drop_first_observation=True)
    blind = model.replace(first_emissions=np.eye(2)[[0, 0, 0]])
    assert pomdp.plan(pomdp.read(path, horizon=3)).value == pytest.approx(pomdp.plan(blind).value)


@pytest.mark.parametrize(
    "name",
    ["two words", "a:b", "x\nT: * identity", "#", "7", "", "start", "R", "(0,0)", "été", "_a"],
)
def test_a_name_that_would_become_syntax_is_refused(path, name):
    with pytest.raises(ValueError, match="cannot hold the name"):
        pomdp.write(path, pomdp.tiger().replace(state_names=("fine", name)))


def test_a_fully_observed_model_without_rewards_is_written_as_pomdp_solve_requires(path):
    pomdp.write(path, read_text(path, "states: 2 actions: 1 start: 1 T: * identity"))
    assert {"observations: 2", "R: * : * : * : * 0"} < set(path.read_text().splitlines())
    assert pomdp.read(path, horizon=1).emissions.tolist() == [[[[1, 0], [0, 1]]]]


@public
def test_public_files_have_their_published_values():
    with (PUBLIC_DIRECTORY / "VALUES.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert rows
    for row in rows:
        result = pomdp.plan(
            pomdp.read(PUBLIC_DIRECTORY / row["file"], horizon=int(row["horizon"]), discount=1)
        )
        assert result.value == pytest.approx(float(row["value"]), rel=1e-4), row


@public
def test_public_files_read_the_same_however_saved_or_are_refused(path):
    refused = {"floatreset": "line 41: .*'OO'", "paint_episodic": "'O: paint : TERM' sums to 2"}
    for name, cause in refused.items():
        with pytest.raises(pomdp.FormatError, match=cause):
            pomdp.read(PUBLIC_DIRECTORY / f"{name}.pomdp", horizon=3)
    for file in PUBLIC_DIRECTORY.glob("*.pomdp"):
        if file.stem not in refused:
            model = pomdp.read(file, horizon=3)
            for change in SAVED_AS.values():
                assert_same(read_text(path, change(file.read_text(encoding="utf-8"))), model)
            pomdp.write(path, model)
            assert_same(pomdp.read(path, horizon=3), model)
