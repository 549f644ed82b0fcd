import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jaxrl_bmdp as jb
from tests.storage.examples import FIXTURES

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def load_fixture(name):
    return jb.load(FIXTURES / f"{name}.jb")[0]


def test_coverage_shows_ratios_and_masks_what_is_unreachable():
    reached, best = np.array([[0.5, 0], [0.2, 0.9]]), np.array([[0.5, 0], [0.8, 1]])
    quality = jb.analysis.CoverQuality(np.array([1, 0.25]), np.zeros(2), reached, best)
    figure, ax = pyplot.subplots()
    assert jb.plot.coverage(quality, ax=ax) is figure
    assert ax.images[0].get_array().tolist() == [[1, 0.25], [None, 0.9]]
    assert "alpha = 0.25" in ax.get_title()


def test_confusion_shows_the_fractions_of_each_state():
    ax = jb.plot.confusion(np.array([[0, 0.5], [0.125, 0.375], [0, 0]])).axes[0]
    assert ax.images[0].get_array().tolist() == [[0, 1], [0.25, 0.75], [None, None]]
    assert [text.get_text() for text in ax.texts] == ["1.00", "0.25", "0.75"]


def test_the_graph_of_a_lock_is_labelled_with_its_correct_actions():
    env = jb.envs.comb_lock(jax.random.key(0), horizon=5)
    correct_actions = np.asarray(env.model.transitions)[..., 0].argmax(-1)
    ax = jb.plot.latent_graph(env, layers=range(2, 4)).axes[0]
    labels = {text.get_position(): int(text.get_text()) for text in ax.texts}
    assert labels == {
        (layer, state): correct_actions[layer, state] for layer in (2, 3) for state in (0, 1)
    }
    assert sum(line.get_color() == "C1" for line in ax.lines) == 8


def test_a_large_graph_shows_only_the_best_policy():
    stay, advance = np.eye(40), np.roll(np.eye(40), 1, axis=1)
    transitions = np.tile(np.stack([stay, advance], axis=1), (2, 1, 1, 1))
    model = jb.LatentModel(stay[0], transitions, np.tile([0.0, 1.0], (2, 40, 1)))
    ax = jb.plot.latent_graph(jax.tree.map(np.float32, model)).axes[0]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0, 0], [1, 1]], [[1, 1], [2, 2]]]


def test_examples_are_lines_or_images_with_a_row_for_each_code_in_use():
    solution = load_fixture("solve")
    examples = np.asarray(solution.examples)
    assert len(jb.plot.examples(solution, layer=0).axes) == 2
    last = jb.plot.examples(solution, layer=1).axes[2]
    np.testing.assert_array_equal([line.get_ydata() for line in last.lines], examples[1, 2])
    (ax,) = jb.plot.examples(solution, layer=1, codes=[2]).axes
    assert ax.get_ylabel() == "code 2"
    with pytest.raises(ValueError, match=r"codes must be among those of layer 1, \[0, 1, 2\]"):
        jb.plot.examples(solution, layer=1, codes=[3])
    images = solution.replace(code_examples=examples.reshape(*examples.shape[:3], 2, 4))
    axes = jb.plot.examples(images, layer=1).axes
    assert [ax.images[0].get_array().shape for ax in axes] == [(2, 4)] * 3 * examples.shape[2]


def test_learning_curves_skip_steps_that_lack_a_metric():
    log = [{"step": 1, "episodes": 10}] + [
        {"step": n, "episodes": 10 * n, "loss": n} for n in (2, 3)
    ]
    (ax,) = jb.plot.learning_curves(log).axes
    assert (ax.get_ylabel(), ax.lines[0].get_xydata().tolist()) == ("loss", [[20, 2], [30, 3]])
    with pytest.raises(ValueError, match="names must be among"):
        jb.plot.learning_curves(log, names=["reward"])


def test_the_last_gap_is_that_of_the_whole_mixture():
    result, tiger = load_fixture("etc"), jb.pomdp.tiger(horizon=3)
    radius, gap = jb.plot.gap_and_radius(result, tiger).axes
    np.testing.assert_array_equal(radius.lines[0].get_ydata(), result.history.radius)
    expected = jb.pomdp.plan(tiger).value - jb.pomdp.value(tiger, result.mixture)
    assert gap.lines[0].get_ydata()[-1] == pytest.approx(float(expected), abs=1e-4)
    assert len(jb.plot.gap_and_radius(load_fixture("etc-low-rank")).axes) == 1


def test_a_batch_of_seeds_is_refused():
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), load_fixture("solve"))
    with pytest.raises(ValueError, match="must be of one seed"):
        jb.plot.latent_graph(batch)
