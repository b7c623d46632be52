"""Small Keras models, and data for them."""

import keras
import numpy as np
from keras import layers

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(2, 3, (32, 5, 5, 3)).astype(np.float32)
VECTORS = RNG.normal(3, 2, (32, 3)).astype(np.float32)
TARGETS = RNG.normal(size=(32, 2)).astype(np.float32)
IS_VALID = np.arange(6) < np.arange(32)[:, None] % 5 + 2
SEQUENCES = RNG.normal(4, 2, (32, 6, 3)).astype(np.float32) * IS_VALID[..., None]


def build_sequential(norm_class=layers.BatchNormalization, **norm_arguments):
    keras.utils.set_random_seed(0)
    norm = norm_class(name="bn", **{"momentum": 0.5, **norm_arguments})
    hidden = layers.Dense(4, use_bias=False), norm, layers.ReLU(), layers.Dense(2)
    return keras.Sequential([keras.Input((3,)), *hidden])


def build_nested(is_base_trainable=True, dtype=None):
    """A Functional model around a Sequential base, with a residual connection."""
    keras.utils.set_random_seed(0)
    stem = [
        keras.Input(IMAGES.shape[1:]),
        layers.Conv2D(4, 1, use_bias=False, dtype=dtype),
        layers.BatchNormalization(momentum=0.5, name="stem_bn", dtype=dtype),
    ]
    base = keras.Sequential(stem, name="base")
    base.trainable = is_base_trainable
    x = keras.Input(IMAGES.shape[1:])
    shortcut = base(x)
    y = layers.DepthwiseConv2D(3, padding="same", use_bias=False, dtype=dtype)(shortcut)
    y = layers.BatchNormalization(momentum=0.5, name="head_bn", dtype=dtype)(y)
    y = layers.ReLU(dtype=dtype)(layers.Add(dtype=dtype)([y, shortcut]))
    return keras.Model(x, layers.Dense(2)(layers.GlobalAveragePooling2D()(y)))


def build_masked():
    keras.utils.set_random_seed(0)
    norm = layers.BatchNormalization(momentum=0.5, name="bn")
    return keras.Sequential([keras.Input((6, 3)), layers.Masking(), norm, layers.Dense(3)])


@keras.saving.register_keras_serializable("tests")
class SubclassedModel(keras.Model):
    """Creates its norm in `build`, adds a loss, and keeps an activation for `compute_loss`."""

    def build(self, input_shape):
        self.dense = layers.Dense(
            2, use_bias=False, kernel_initializer=keras.initializers.Identity()
        )
        self.norm = layers.BatchNormalization(momentum=0.5, name="bn")
        self.dense.build(input_shape)
        self.norm.build((None, 2))

    def call(self, x, training=False):
        self.hidden = self.dense(x)
        self.add_loss(0.01 * keras.ops.mean(self.hidden**2))
        return self.norm(self.hidden, training=training)

    def compute_loss(self, x, y, y_pred, sample_weight, training):
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        return loss + 0.1 * keras.ops.mean(self.hidden) if training else loss


@keras.saving.register_keras_serializable("tests")
class DoubledNorm(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return 2 * super().call(inputs, training)


class HandwrittenNorm(keras.Layer):
    def build(self, input_shape):
        shape = input_shape[-1:]
        self.gamma = self.add_weight(shape, "ones", name="gamma")
        self.beta = self.add_weight(shape, "zeros", name="beta")
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="running_mean")
        self.var = self.add_weight(shape, "ones", trainable=False, name="running_var")

    def call(self, x, training=False):
        mean, var = self.mean.value, self.var.value
        if training and self.trainable:
            mean, var = x.mean(0), x.var(0)
            self.mean.assign(0.9 * self.mean + 0.1 * mean)
            self.var.assign(0.9 * self.var + 0.1 * var)
        return self.gamma * (x - mean) / keras.ops.sqrt(var + 1e-3) + self.beta


def train_model(model, x=VECTORS, y=TARGETS, callbacks=None, **compile_arguments):
    """Runs `fit`, `evaluate` and `predict`, and returns their results and the weights."""
    model.compile(keras.optimizers.SGD(0.05), "mse", metrics=["mae"], **compile_arguments)
    history = model.fit(x, y, 8, shuffle=False, verbose=0, callbacks=callbacks).history
    scores = model.evaluate(x, y, 8, verbose=0)
    return history["loss"], scores, model.predict(x, 8, verbose=0), model.get_weights()
