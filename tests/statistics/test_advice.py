"""Following `diagnose` never lowers held-out accuracy, however a network was broken."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxbn

PIXELS, LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(LABELS))
PIXELS, LABELS = np.float32(PIXELS[ORDER].reshape(-1, 8, 8, 1) / 16), LABELS[ORDER]
TRAINING, HELD_OUT = np.arange(1024), np.arange(1024, len(LABELS))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        for name, width in (("stem", 8), ("middle", 16), ("top", 32)):
            x = nn.Conv(width, (3, 3), 1 if name == "stem" else 2)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name=name)(x))
        return nn.Dense(10)(x.mean((1, 2)))


class InferenceNet(Net):
    def __call__(self, x):
        return super().__call__(x)


def standardize_pixels(pixels):
    return (pixels - 0.3) / 0.4


def invert_pixels(pixels):
    return standardize_pixels(1 - pixels)


def train_model(model, variables, preprocess_fn):
    adam = optax.adam(optax.cosine_decay_schedule(0.02, 160))

    def run_step(carry, batch):
        def loss_fn(params):
            logits, new = model.apply(
                carry[0] | {"params": params}, batch[0], True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), new

        gradients, new = jax.grad(loss_fn, has_aux=True)(carry[0]["params"])
        changes, moments = adam.update(gradients, carry[1])
        return (new | {"params": optax.apply_updates(carry[0]["params"], changes)}, moments)

    rows = np.tile(TRAINING, 5).reshape(-1, 32)
    carry = variables, adam.init(variables["params"])
    run_step = jax.jit(run_step)
    for batch in zip(preprocess_fn(PIXELS[rows]), LABELS[rows], strict=True):
        carry = run_step(carry, batch)
    return carry[0]


@pytest.fixture(scope="module")
def networks():
    initial = jax.jit(Net().init)(jax.random.key(0), PIXELS[:1])
    good = train_model(Net(), initial, standardize_pixels)
    fine_tuned = train_model(
        jaxbn.linen.convert(Net(), frozen=True, where=["stem", "middle"]), good, invert_pixels
    )

    def change_statistics(change):
        return good | {"batch_stats": jax.tree.map(change, good["batch_stats"])}

    return {
        "good": good,
        "lagging": train_model(jaxbn.linen.convert(Net(), momentum=0.997), initial, np.asarray),
        "fine-tuned": fine_tuned,
        "never updated": good | {"batch_stats": initial["batch_stats"]},
        "stale": change_statistics(lambda a: 3 * a),
        "damaged": change_statistics(lambda a: a.at[0].set(np.nan)),
        "averaged": good
        | {"params": optax.incremental_update(initial["params"], good["params"], 0.3)},
    }


@jax.jit
def compute_accuracy(variables, x):
    return (Net().apply(variables, x).argmax(-1) == LABELS[HELD_OUT]).mean()


def follow_advice(variables, preprocess_fn, rows, intended, frozen):
    """Follows each report until one is healthy. Returns the accuracy and the steps taken."""
    # The wrapper hides the `train` flag, so the tools cannot tell which layers are frozen.
    done, keep, model = [], None, InferenceNet()
    while True:
        batches = list(preprocess_fn(PIXELS[rows]).reshape(-1, 32, 8, 8, 1))
        report = jaxbn.linen.diagnose(model, variables, batches, keep_layers=keep)
        if "check preprocessing" in report.advice and preprocess_fn is not intended:
            preprocess_fn, step = intended, "preprocessing"
        elif "shuffle" in report.advice:
            with pytest.raises(ValueError, match="not shuffled"):
                jaxbn.linen.reestimate(model, variables, batches)
            rows, step = TRAINING, "shuffle"
        elif "keep frozen" in report.advice and keep != frozen:
            keep, step = frozen, "keep"
        elif "reestimate" in report.advice:
            variables = jaxbn.linen.reestimate(model, variables, batches, keep_layers=keep)
            step = "reestimate"
        else:
            assert report.healthy, report
            return compute_accuracy(variables, preprocess_fn(PIXELS[HELD_OUT])), done
        assert step not in done
        done.append(step)


def fade_pixels(pixels):
    return standardize_pixels(0.5 * pixels + 0.4)


SORTED = np.argsort(LABELS[TRAINING], kind="stable")


@pytest.mark.parametrize(
    ("network", "preprocess_fn", "rows", "intended", "steps"),
    [
        ("good", standardize_pixels, TRAINING, standardize_pixels, []),
        ("good", standardize_pixels, SORTED, standardize_pixels, ["shuffle"]),
        ("good", np.asarray, TRAINING, standardize_pixels, ["preprocessing"]),
        (
            "good",
            fade_pixels,
            TRAINING,
            fade_pixels,
            ["reestimate"],
        ),  # The input distribution has shifted.
        ("never updated", standardize_pixels, TRAINING, standardize_pixels, ["reestimate"]),
        ("stale", standardize_pixels, SORTED, standardize_pixels, ["shuffle", "reestimate"]),
        ("lagging", np.asarray, TRAINING, np.asarray, ["reestimate"]),
        ("damaged", standardize_pixels, TRAINING, standardize_pixels, ["reestimate"]),
        ("averaged", standardize_pixels, TRAINING, standardize_pixels, ["reestimate"]),
        ("fine-tuned", invert_pixels, TRAINING, invert_pixels, ["keep"]),
        ("fine-tuned", np.asarray, TRAINING, invert_pixels, ["keep", "preprocessing"]),
    ],
)
def test_the_advice_never_hurts(networks, network, preprocess_fn, rows, intended, steps):
    frozen = ["stem", "middle"] if network == "fine-tuned" else None
    after, done = follow_advice(networks[network], preprocess_fn, rows, intended, frozen)
    assert done == steps
    assert after >= max(compute_accuracy(networks[network], preprocess_fn(PIXELS[HELD_OUT])), 0.9)


def test_lagging_averages_get_reestimate_as_the_first_advice(networks):
    batches = list(PIXELS[TRAINING].reshape(-1, 32, 8, 8, 1))
    report = jaxbn.linen.diagnose(Net(), networks["lagging"], batches)
    assert report.first.off
    assert report.advice == ("reestimate",), report.first
