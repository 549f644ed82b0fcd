import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from tests.pomdp import brute_force
from tests.toys import assert_same

TIGER = pomdp.tiger().replace(horizon=None, discount=0.95)
ALPHA = "0\n1.5 -2e1 \n\n2\n0 3\n\n"
XML = """\
<?xml version="1.0" encoding="ISO-8859-1"?>
<Policy version="0.1" type="value" model="R&D/<café>.pomdp">
<AlphaVector vectorLength="2" numObsValue="1" numVectors="2">
<Vector action="0" obsValue="0">1.5 -2e1 </Vector>
<SparseVector action="2" obsValue="0"><Entry>1 3</Entry></SparseVector>
</AlphaVector> </Policy>
"""
PLANES = """\
# A comment, with { and <.
{
  policyType => "MaxPlanesLowerBound",
  numPlanes => 2,
  planes => [
    { action => 0, numEntries => 2, entries => [ 0, 1.5, 1, -2e1 ] },
    {action=>2, numEntries=>2, entries=>[1,3,0,0]}
  ]
}
"""
ALPHA_LAYOUTS = "0 1.5 -20\n2 0 3", "0 1.5 -20 2 0 3", "0 1.5\n-20\n2\n0\n# A comment.\n3"


@pytest.mark.parametrize("text", [ALPHA, XML, PLANES, *ALPHA_LAYOUTS])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("latin-1"),
        lambda text: text.replace("\n", "\r\n").replace(" ", " \t").encode("utf-8-sig"),
        lambda text: f"\n{text}".rstrip().encode(),
    ],
)
def test_every_format_is_recognized_by_its_content_however_saved(tmp_path, text, encode):
    (tmp_path / "policy.out").write_bytes(encode(text))
    policy = pomdp.read_policy(tmp_path / "policy.out", TIGER)
    assert policy.vectors.tolist() == [[[1.5, -20], [0, 3]]]
    assert policy.actions.tolist() == [[0, 2]]


def test_a_plane_applies_only_to_beliefs_within_its_entries(tmp_path):
    text = PLANES.replace("2, entries=>[1,3,0,0]", "1, entries=>[1,3]")
    (path := tmp_path / "masked.policy").write_text(text)
    for start, expected in [([0.0, 1.0], 2), ([1e-6, 1 - 1e-6], 0)]:
        model = TIGER.replace(start=np.array(start), horizon=1)
        policy = pomdp.read_policy(path, model)
        assert jb.rollout(jax.random.key(0), model, policy, episodes=1).actions.item() == expected


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_short_vectors_are_not_joined_to_fit_a_larger_model(tmp_path, separator):
    (path := tmp_path / "a.alpha").write_text(f"0\n1 2{separator}1\n3 4")
    model = brute_force.make_random_model(0, horizon=None, states=5, discount=0.5)
    with pytest.raises(pomdp.FormatError, match="line 2: the vector has 2 entries"):
        pomdp.read_policy(path, model)


@pytest.mark.parametrize("name", ["tiger.alpha", "tiger.policy"])
def test_a_written_policy_reads_back_and_earns_its_value(tmp_path, name):
    result, model = pomdp.plan(TIGER, tolerance=0.1), TIGER.replace(horizon=200)
    pomdp.write_policy(tmp_path / name, result.policy)
    policy = pomdp.read_policy(tmp_path / name, model)
    assert_same(policy, result.policy)
    evaluation = jb.evaluate(jax.random.key(0), model, policy, episodes=4000)
    assert abs(evaluation.mean_return - result.value) < 4 * evaluation.standard_error < 2.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file has no vector"),
        ("0\n1 2\n\n1\n", "line 4: the file ends"),
        ("3\n1 2", "line 1: action 3 is out of range: the model has 3 actions"),
        ("0\n1 2\n1.5 2", "line 3: expected the index of one action"),
        ("0\n1 2 3", "line 2: the vector has 3 entries, but the model has 2 states"),
        ("0\n1 nan", "line 2: expected a finite number, but found 'nan'"),
        pytest.param(f"0\n{'1' * 10**6}x 1", "line 2: expected a finite number", id="long token"),
        (PLANES[:-8], "line 7: the file ends"),
        (PLANES + "}", "line 10: expected the end of the file"),
        (PLANES.replace("MaxPlanes", "Other"), "line 3: expected .MaxPlanesLowerBound"),
        (PLANES.replace("Planes => 2", "Planes => 3"), "numPlanes is 3, but the file has 2"),
        (PLANES.replace("0,0]", "1,0]"), "line 7: numEntries is 2, but the file has 1"),
        (PLANES.replace("0,0]", "2,0]"), "line 7: state 2 is out of range"),
        (XML.replace("<Entry>1 3</Entry>", "1 3"), "line 5: the text '1 3' is in neither"),
        (XML.replace("<Entry>", "0 1<Entry>"), "line 5: the text '0 1' is in neither"),
        (XML[:-12], "line 6: malformed XML"),
        (XML.replace('Length="2"', 'Length="9"'), "line 3: vectorLength is 9, but"),
        (XML.replace('Vectors="2"', 'Vectors="5"'), "line 3: .* the file has 2"),
        (XML.replace('ObsValue="1"', 'ObsValue="4"'), "line 3: .*observed state"),
        (XML.replace("1.5 ", ""), "line 4: the vector has 1 entries"),
        (XML.replace('action="2"', ""), "line 5: expected the index of one action"),
        (XML.replace(">1 3", ">2 3"), "line 5: state 2 is out of range"),
        (XML.replace("Entry", "Item"), "line 5: unexpected element <Item>"),
    ],
)
def test_a_malformed_or_mismatched_file_gets_its_line_and_cause(tmp_path, text, message):
    (path := tmp_path / "policy").write_text(text, encoding="utf-8")
    with pytest.raises(pomdp.FormatError, match=message):
        pomdp.read_policy(path, TIGER)


def test_other_policies_and_suffixes_are_refused(tmp_path):
    with pytest.raises(TypeError, match="one stationary BeliefPolicy"):
        pomdp.write_policy(tmp_path / "a.alpha", pomdp.plan(pomdp.tiger()).policy)
    policy = pomdp.BeliefPolicy(TIGER, np.zeros((1, 1, 2)), np.zeros((1, 1), int))
    with pytest.raises(ValueError, match=r"must end in \.alpha or \.policy"):
        pomdp.write_policy(tmp_path / "a.txt", policy)
    assert not list(tmp_path.iterdir())
