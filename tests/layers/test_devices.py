"""Statistics over several devices equal those of one device on the whole batch."""

import itertools
import re
import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbn
from tests.support import reference
from tests.support.reference import assert_trees_close, make_layer, sample_normal

PARAMS, STATE = make_layer(3)
UNEVEN_MASK = np.array([1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1], bool)[:, None]
CASES = {
    "default": (sample_normal((48, 5, 3)), None, {}),
    "one example each": (sample_normal((4, 3)), None, {"unbiased": True}),
    "uneven, large mean": (
        np.where(UNEVEN_MASK, sample_normal((16, 3), 0, 1e6), np.nan),
        UNEVEN_MASK,
        {},
    ),
    "ghost and renorm": (
        sample_normal((16, 3)),
        UNEVEN_MASK,
        {"ghost_size": 2, "renorm": jaxbn.Renorm(), "epsilon": 0.1},
    ),
}


def make_mesh(axis_type=AxisType.Auto, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def make_parallel_layer(mode, **options):
    def apply_local(params, x, mask, **extra_options):
        return jaxbn.batch_norm(
            params, STATE, x, training=True, mask=mask, **options, **extra_options
        )

    apply_synchronized = partial(apply_local, axis_name="data")
    if mode.startswith("shard_map"):
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P("data"), P())}
        return jax.shard_map(
            apply_synchronized, mesh=make_mesh(), check_vma=mode == "shard_map", **specs
        )
    if mode == "vmap":

        def apply_vmapped(params, x, mask):
            shards = jax.tree.map(lambda a: a.reshape(4, -1, *a.shape[1:]), (x, mask))
            y, state = jax.vmap(apply_synchronized, (None, 0, 0), (0, None), "data")(
                params, *shards
            )
            return y.reshape(x.shape), state

        return apply_vmapped
    return apply_local


def compile_and_run_step(mode, x, mask, dy, **options):
    mesh = make_mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    if mode != "vmap":
        x, mask, dy = jax.device_put((x, mask, dy), NamedSharding(mesh, P("data")))
    forward = make_parallel_layer(mode, **options)

    def run_step(x, mask, dy):
        y, pullback, state = jax.vjp(lambda p, x: forward(p, x, mask), PARAMS, x, has_aux=True)
        return y, state, pullback(dy)

    with jax.set_mesh(mesh):
        lowered_forward = jax.jit(forward).lower(PARAMS, x, mask)
        compiled = jax.jit(run_step).lower(x, mask, dy).compile()
        return compiled(x, mask, dy), lowered_forward, compiled


def list_collectives(compiled):
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())


@pytest.mark.parametrize(
    ("mode", "case"),
    [
        *itertools.product(["auto", "explicit", "shard_map"], CASES),
        *itertools.product(
            ["shard_map unchecked", "vmap"], ["uneven, large mean", "ghost and renorm"]
        ),
    ],
)
def test_matches_one_device_with_bounded_collective_count(mode, case):
    x, mask, options = CASES[case]
    dy = sample_normal(x.shape, 5)
    results, forward, compiled_step = compile_and_run_step(
        mode, x, mask, dy, momentum=0.5, **options
    )
    expected = reference.batch_norm(PARAMS, STATE, x, dy, mask=mask, momentum=0.5, **options)
    assert_trees_close(
        results,
        (expected.y, expected.mean, expected.var, expected.dscale, expected.dbias, expected.dx),
        2e-5,
    )

    assert set(list_collectives(compiled_step)) <= {"all-reduce"}
    if mode in ("auto", "explicit", "shard_map"):
        forward_collective_count = len(list_collectives(forward.compile()))
        assert 1 <= forward_collective_count <= (1 if mode == "shard_map" else 2)
        assert len(list_collectives(compiled_step)) <= forward_collective_count + 1


def test_uneven_shards():
    x, mask = np.float32([0, 0, 0, 0, 0, 0, 10, np.nan])[:, None].repeat(3, 1), np.arange(8) < 7
    _, state = jax.jit(make_parallel_layer("shard_map", momentum=0))(PARAMS, x, mask)
    assert_trees_close(state, (1.428571, 12.244898))


def test_a_constant_channel_is_exact_across_devices():
    x, mask = jnp.full((16, 3), 1e10), UNEVEN_MASK
    y, state = jax.jit(make_parallel_layer("shard_map", momentum=0))(jaxbn.init(3)[0], x, mask)
    assert not y.any()
    assert not state.var.any()


def test_axis_index_groups():
    x, dy, groups = sample_normal((4, 2, 3), 0, 1e4), sample_normal((4, 2, 3), 1), [[3, 0], [1, 2]]
    options = {"axis_name": "data", "axis_index_groups": groups}
    apply_local = partial(reference.run_train_step, PARAMS, STATE, **options)
    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": False}
    results = jax.jit(jax.shard_map(apply_local, mesh=make_mesh(), **specs))(x, dy)
    for group in map(np.array, groups):
        expected = reference.batch_norm(PARAMS, STATE, x[group], dy[group])
        assert_trees_close(
            [np.asarray(results[name])[group] for name in ("y", "dx")], (expected.y, expected.dx)
        )
        assert_trees_close(np.asarray(results["var"]).reshape(4, 3)[group[0]], expected.var)


def test_groups_of_unequal_size_are_rejected():
    def apply_local(x):
        groups = [[0, 1, 2], [3]]
        return jaxbn.batch_norm(
            PARAMS, STATE, x, training=True, axis_name="i", axis_index_groups=groups
        )

    with pytest.raises(ValueError, match="groups of one size"):
        jax.vmap(apply_local, axis_name="i")(sample_normal((4, 2, 3)))


def test_pmap():
    x = sample_normal((4, 2, 3))
    apply_local = partial(jaxbn.batch_norm, PARAMS, STATE, training=True, axis_name="i")
    y, _ = jax.pmap(apply_local, "i", devices=jax.devices("cpu"))(x)
    assert_trees_close(y, reference.batch_norm(PARAMS, STATE, x).y)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_batch_and_features_both_sharded(axis_type, dtype):
    mesh, (params, state) = make_mesh(axis_type, (2, 2), ("data", "model")), make_layer(4)
    x = sample_normal((8, 4), dtype=dtype)
    x, dy = jax.device_put((x, np.square(x)), NamedSharding(mesh, P("data", "model")))
    with jax.set_mesh(mesh):
        results = jax.jit(reference.run_train_step)(params, state, x, dy)
        assert_trees_close(jaxbn.backward(params, x, dy)[0], results["dx"], 1e-2)
        assert_trees_close(
            jaxbn.population_statistics([x]).var, reference.to_float64(x).var(0, ddof=1)
        )
    expected = reference.batch_norm(params, state, x, dy)
    assert_trees_close(results, {name: getattr(expected, name) for name in results}, 1e-2)


def test_two_processes_match_one(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    x, dy = np.asarray(sample_normal((16, 3), 0, 1e4)), np.asarray(sample_normal((16, 3), 1))
    np.savez(tmp_path / "in.npz", x=x, dy=dy, mask=UNEVEN_MASK)
    command = [sys.executable, "-m", "tests.support.distributed_worker", address, tmp_path]
    workers = [subprocess.Popen([*command, str(index)]) for index in range(2)]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = reference.batch_norm(*jaxbn.init(3), x, dy, mask=UNEVEN_MASK)
    for index, rows in enumerate([np.s_[:8], np.s_[8:]]):
        for mode in ("jit", "shard_map"):
            with np.load(tmp_path / f"{mode}{index}.npz") as saved:
                expected_arrays = (
                    expected.y[rows],
                    expected.mean,
                    expected.var,
                    expected.dscale,
                    expected.dbias,
                    expected.dx[rows],
                )
                assert_trees_close(list(saved.values()), expected_arrays)


@pytest.mark.parametrize(
    "options", [{}, {"ghost_size": 2}, {"mask": UNEVEN_MASK}, {"training": False}]
)
def test_explicit_sharding_without_a_mesh_context(options):
    x = jax.device_put(
        sample_normal((16, 3)), NamedSharding(make_mesh(AxisType.Explicit), P("data"))
    )
    y, _ = jaxbn.batch_norm(PARAMS, STATE, x, **{"training": True} | options)
    assert_trees_close(y, reference.batch_norm(PARAMS, STATE, x, **options).y, 1e-4)
    assert y.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_ghost_batches_that_span_devices(mode):
    x, dy, mask = sample_normal((8, 3)), sample_normal((8, 3), 1), np.arange(8)[:, None] != 2
    results, *_ = compile_and_run_step(mode, x, mask, dy, ghost_size=4)
    expected = reference.batch_norm(PARAMS, STATE, x, dy, mask=mask, ghost_size=4)
    assert_trees_close(
        results,
        (expected.y, expected.mean, expected.var, expected.dscale, expected.dbias, expected.dx),
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_position_axis(axis_type):
    x = sample_normal((4, 8, 3), 0, 1e4)
    sharded_x = jax.device_put(x, NamedSharding(make_mesh(axis_type), P(None, "data")))
    assert_trees_close(
        make_parallel_layer("auto")(PARAMS, sharded_x, None)[0],
        reference.batch_norm(PARAMS, STATE, x).y,
    )


def test_adapt_reduces_over_axis_name():
    def apply_local(x):
        return jaxbn.batch_norm(PARAMS, STATE, x, training=False, adapt=1, axis_name="i")[0]

    x = sample_normal((4, 1, 3))
    assert_trees_close(
        jax.vmap(apply_local, axis_name="i")(x), reference.batch_norm(PARAMS, STATE, x).y
    )


@pytest.mark.parametrize("spec", [P("data"), P(None, "data", "model")])
@pytest.mark.parametrize("options", [{}, {"ghost_size": 4, "activation": "relu"}])
def test_an_explicit_mesh_of_one_device(spec, options):
    with jax.set_mesh(make_mesh(AxisType.Explicit, (1, 1), ("data", "model"))):
        x, dy = jax.device_put((sample_normal((8, 5, 3)), sample_normal((8, 5, 3), 1)), spec)
        actual = jax.jit(partial(reference.run_train_step, **options))(PARAMS, STATE, x, dy)
    expected = reference.batch_norm(PARAMS, STATE, x, dy, **options)
    assert_trees_close(actual, {name: getattr(expected, name) for name in actual})
