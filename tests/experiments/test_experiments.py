"""Runs each command end to end at a small size, and checks its qualitative result."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from experiments import _resnet, batch_size, mnist, online, recurrent, repair, shift, sweep
from experiments._training import Examples
from tests.support.experiments import run_experiment
from tests.support.reference import assert_trees_close


def test_mnist_learns_faster_with_batch_norm(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(mnist, "CHECKPOINT_COUNT", 6)
    results = run_experiment("mnist --dataset digits --steps 300 --seeds 2", tmp_path)
    final = {variant: np.array(curves)[:, -1] for variant, curves in results["accuracy"].items()}
    assert final["With batch norm"].min() > 88 > 50 > final["Without batch norm"].max()
    assert (np.diff(results["percentiles"]["With batch norm"]) > 0).all()
    assert np.shape(results["shift"]["With batch norm"]) == (2, 6, 3)
    assert "Steps to reach the baseline's" in capsys.readouterr().out


def test_sweep_tolerates_small_initial_scale_with_batch_norm(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "SCALES", (0.001,))
    accuracy = run_experiment("sweep --dataset digits --steps 250 --seeds 1", tmp_path)["accuracy"]
    assert np.max(accuracy["With batch norm"]) > 80 > 20 > np.max(accuracy["Without batch norm"])


def test_shift_adaptation_recovers_accuracy(tmp_path, monkeypatch):
    monkeypatch.setattr(shift, "SHIFTS", {"Contrast": (1.0, 0.2), "Noise": (0.0, 0.3)})
    monkeypatch.setattr(shift, "CONV_FEATURES", (8, 16))
    accuracy = run_experiment("shift --steps 250 --seeds 1", tmp_path)["accuracy"]["Contrast"]
    for variant in (shift.VARIANTS[2], shift.VARIANTS[-1]):
        assert accuracy[variant][0][1] > accuracy[shift.VARIANTS[1]][0][1] + 10


def test_repair_restores_accuracy(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "CALIBRATION_EXAMPLE_COUNT", 512)
    monkeypatch.setattr(repair, "CONV_FEATURES", (8, 16))
    monkeypatch.setattr(repair, "BATCH_SIZE", 32)
    results = run_experiment("repair --steps 150 --seeds 1", tmp_path)
    before, after = (
        {case: scores[0] for case, scores in results[stage].items()}
        for stage in ("before", "after")
    )
    assert results["said"]["Nothing"] == ["healthy"]
    assert "first norm" in results["said"]["Wrong preprocessing"][0]
    assert all(after[case] >= max(before[case], 80) for case in before)
    assert after["Shifted inputs"] > before["Shifted inputs"] + 10


def test_online_norm_trains_deep_sigmoid_network(tmp_path, monkeypatch):
    monkeypatch.setattr(
        online, "VARIANTS", {name: online.VARIANTS[name] for name in ("None, 1", "Online, 1")}
    )
    monkeypatch.setattr(online, "TASKS", {"deep": ("sigmoid", 4, True)})
    monkeypatch.setattr(online, "LEARNING_RATES", (0.01,))
    monkeypatch.setattr(online, "WIDTH", 32)
    results = run_experiment("online --steps 2000 --seeds 1", tmp_path)
    assert_trees_close(results["inference_loss"], results["training_mode_loss"], 0.05)
    error = results["error"]
    assert error["Online, 1"][0][0] < 30 < 60 < error["None, 1"][0][0]


def test_distribution_shift_is_earth_movers_distance():
    quantiles = np.array([[-1.0, 1.0], [2.0, 4.0], [1.0, 5.0]]).reshape(3, 1, 2, 1)
    assert_trees_close(
        mnist.compute_distribution_shift(quantiles),
        {"shift": np.array([[3], [1]]), "relative_shift": np.array([[3], [2 / 3]])},
    )


def test_batch_size_two_improves_with_frozen_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_size, "GHOST_SIZES", (2,))
    monkeypatch.setattr(batch_size, "DEPTH", 2)
    error = run_experiment("batch-size --steps 248 --seeds 1", tmp_path)["error"]
    assert error["Renormalized, then frozen"][0][0] < error["Plain"][0][0] / 2


def test_recurrent_per_step_statistics_reduce_text_loss(tmp_path, monkeypatch):
    def create_small_variants(network_fn, length, include_step_bias):
        return {
            "Shared statistics": network_fn(1).clone(features=16),
            "Per-step statistics": network_fn(length).clone(features=16),
        }

    monkeypatch.setattr(recurrent, "create_variants", create_small_variants)
    (tmp_path / "words.txt").write_text("\n".join("ab" * (n % 4) + f"{n:b}" for n in range(80)))
    results = run_experiment(
        f"recurrent --text {tmp_path / 'words.txt'} --steps 200 --seeds 1 --batch 16", tmp_path
    )
    assert len(results["generated"]) == 20
    assert set("".join(results["generated"])) == set("ab01")
    shared, per_step = (losses[-1] for (losses,) in results["final_loss"].values())
    initial_loss = results["loss"]["Per-step statistics"][0][0]
    assert per_step < min(initial_loss - 0.1, shared)


def test_recurrent_variants_return_logits_per_time_step():
    batch = Examples(np.zeros((2, 3), int), np.zeros((2, 3), int))
    variants = recurrent.create_variants(partial(recurrent.Network, 5, 4), 3, True)
    assert [model.max_steps for model in variants.values()] == [None, 1, 3, 3]
    for model in variants.values():
        logits, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), batch)
        assert logits.shape == (2, 3, 5)


def test_recurrent_generation_adds_step_bias():
    model = recurrent.Network(class_count=3, features=2, max_steps=3, step_bias_count=3)
    batch = Examples(np.zeros((2, 3), int), np.zeros((2, 3), int))
    variables = jax.tree.map(
        jax.numpy.zeros_like, jax.eval_shape(model.init, jax.random.key(0), batch)
    )
    variables["params"]["by_step"] = jax.numpy.asarray(99.0 * np.eye(3)[[2, 1, 0]])
    assert recurrent.generate_lines(model, variables, "ab", 2) == ["ba", "ba"]


def test_prompt_is_prepended_without_labels():
    x, y = recurrent.prepend_prompt(Examples(np.array([[0, 7]]), np.array([[7, 0]])), 3)
    assert (x.tolist(), y.tolist()) == ([[1, 2, 1, 0, 7]], [[-1, -1, -1, 7, 0]])


def test_invalid_data_dir_prints_one_line_error(tmp_path):
    with pytest.raises(SystemExit, match=r"^error: there is no train-images[^\n]*$"):
        run_experiment("mnist --data-dir nowhere", tmp_path)


def test_resnet_50_has_the_published_size():
    model = nnx.eval_shape(lambda: _resnet.ResNet(50, nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 25_557_032
