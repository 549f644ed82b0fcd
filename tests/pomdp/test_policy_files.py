import jax
import numpy as np
import pytest

import jaxrl_bmdp as jb
from jaxrl_bmdp import pomdp
from tests.toys import assert_same

TIGER = pomdp.tiger().replace(horizon=None, discount=0.95)
ALPHA = "0\n1.5 -2e1 \n\n2\n0 3\n\n"
XML = """\
<?xml version="1.0" encoding="ISO-8859-1"?>
<Policy version="0.1" type="value" model="café.pomdp">
<AlphaVector vectorLength="2" numObsValue="1" numVectors="2">
<Vector action="0" obsValue="0">1.5 -2e1 </Vector>
<SparseVector action="2" obsValue="0"><Entry>1 3</Entry></SparseVector>
</AlphaVector> </Policy>
"""


@pytest.mark.parametrize(("name", "text"), [("a.alpha", ALPHA), ("a.POLICY", XML)])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("latin-1"),
        lambda text: text.replace("\n", "\r\n").replace(" ", " \t").encode("utf-8-sig"),
        lambda text: f"\n{text}".rstrip().encode(),
    ],
)
def test_both_formats_are_read_however_saved(tmp_path, name, text, encode):
    (tmp_path / name).write_bytes(encode(text))
    policy = pomdp.read_policy(tmp_path / name, TIGER)
    assert policy.vectors.tolist() == [[[1.5, -20], [0, 3]]]
    assert policy.actions.tolist() == [[0, 2]]


@pytest.mark.parametrize("name", ["tiger.alpha", "tiger.policy"])
def test_a_written_policy_reads_back_and_earns_its_value(tmp_path, name):
    result, model = pomdp.plan(TIGER, tolerance=0.1), TIGER.replace(horizon=200)
    pomdp.write_policy(tmp_path / name, result.policy)
    policy = pomdp.read_policy(tmp_path / name, model)
    assert_same(policy, result.policy)
    evaluation = jb.evaluate(jax.random.key(0), model, policy, episodes=4000)
    assert abs(evaluation.mean_return - result.value) < 4 * evaluation.standard_error < 2.5


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("alpha", "", "line 1: the file has no vector"),
        ("alpha", "0\n1 2\n\n1\n", "line 4: the file ends"),
        ("alpha", "3\n1 2", "line 1: action 3 is out of range: the model has 3 actions"),
        ("alpha", "0\n1 2\n1 2", "line 3: expected the index of one action"),
        ("alpha", "0\n1 2 3", "line 2: the vector has 3 entries, but the model has 2 states"),
        ("alpha", "0\n1 nan", "line 2: expected a finite number, but found 'nan'"),
        ("policy", ALPHA, "line 1: malformed XML"),
        ("policy", XML[:-12], "line 6: malformed XML"),
        ("policy", XML.replace('Length="2"', 'Length="9"'), "line 3: vectorLength is 9, but"),
        ("policy", XML.replace('Vectors="2"', 'Vectors="5"'), "line 3: .* the file has 2"),
        ("policy", XML.replace('ObsValue="1"', 'ObsValue="4"'), "line 3: .*observed state"),
        ("policy", XML.replace("1.5 ", ""), "line 4: the vector has 1 entries"),
        ("policy", XML.replace('action="2"', ""), "line 5: expected the index of one action"),
        ("policy", XML.replace(">1 3", ">2 3"), "line 5: state 2 is out of range"),
        ("policy", XML.replace("Entry", "Item"), "line 5: unexpected element <Item>"),
    ],
)
def test_a_malformed_or_mismatched_file_gets_its_line_and_cause(tmp_path, suffix, text, message):
    (path := tmp_path / f"policy.{suffix}").write_text(text, encoding="utf-8")
    with pytest.raises(pomdp.FormatError, match=message):
        pomdp.read_policy(path, TIGER)


def test_other_policies_and_suffixes_are_refused(tmp_path):
    with pytest.raises(TypeError, match="one stationary BeliefPolicy"):
        pomdp.write_policy(tmp_path / "a.alpha", pomdp.plan(pomdp.tiger()).policy)
    policy = pomdp.BeliefPolicy(TIGER, np.zeros((1, 1, 2)), np.zeros((1, 1), int))
    with pytest.raises(ValueError, match=r"must end in \.alpha or \.policy"):
        pomdp.write_policy(tmp_path / "a.txt", policy)
    assert not list(tmp_path.iterdir())
