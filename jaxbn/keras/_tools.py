"""`reestimate` and `diagnose` for a Keras model, on the data that `fit` takes."""

import itertools
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

import jax
import keras

from jaxbn._core.validation import validate_positive_int
from jaxbn._statistics import functional
from jaxbn._statistics.diagnosis import Diagnosis
from jaxbn._utils.paths import Where
from jaxbn.keras import _models
from jaxbn.keras._private_api import iterate_epoch

_PRECHECK_BATCH_COUNT = 4


def reestimate(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    batch_size: int = 32,
    *,
    steps: int | None = None,
    keep_layers: Where = None,
    include_layers: Where = None,
    allow_unshuffled: bool = False,
) -> None:
    """Runs Algorithm 2 in place, for exactly the batch norms that `fit` would update.

    Dropout and augmentation are off, and Keras's masks apply. If it raises, nothing is written.

    Args:
        model: any built model, converted or not.
        x: what `fit` takes: arrays, which are shuffled with a fixed seed, or a dataset or generator
            whose batches are shuffled as in training.
        y: ignored, as are any labels in `x`.
        batch_size: for arrays. Use that of training.
        steps: the number of batches to read. An infinite source needs it.
        keep_layers, include_layers, allow_unshuffled: as in `jaxbn.reestimate`.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> jaxbn.keras.reestimate(model, np.array([[1.0], [3.0]]))
    >>> print(*model.get_weights()[2:])
    [2.] [2.]
    """
    batches = _iterate_inputs(model, x, y, batch_size, steps)
    options = {"keep_layers": keep_layers, "include_layers": include_layers}
    updates = _estimate_updates(model, batches, allow_unshuffled=allow_unshuffled, **options)
    for variable, value in updates:
        variable.assign(value)


def diagnose(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    batch_size: int = 32,
    *,
    steps: int | None = None,
    keep_layers: Where = None,
    include_layers: Where = None,
) -> Diagnosis:
    """Reports how well each norm's moving statistics fit `x`. Call it as `reestimate`.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> jaxbn.keras.diagnose(model, np.arange(16.0)[:, None]).rows[0].flags
    ('never updated', 'stale')
    """
    batches = _iterate_inputs(model, x, y, batch_size, steps)
    options: dict[str, Any] = {"keep_layers": keep_layers, "include_layers": include_layers}
    return functional.diagnose(model.stateless_call, *_get_values(model), batches, **options)


class ReestimateCallback(keras.callbacks.Callback):
    """Runs `reestimate` before each validation and at the end of training.

    It sees the weights that are evaluated or kept, so also those that `use_ema=True` and
    `SwapEMAWeights` put in the model. It takes the arguments of `reestimate`, without the model.
    """

    model: Any

    def __init__(
        self,
        x: Any,
        y: Any = None,
        batch_size: int = 32,
        *,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(x, GeneratorType) and steps is None:
            raise ValueError(
                "x is a generator and steps=None, so the first pass would exhaust it. Pass steps, "
                "or data that can be read repeatedly."
            )
        self._data, self._steps, self._options = (x, y, batch_size), steps, options

    def on_train_begin(self, logs: object = None) -> None:
        """Reports bad arguments before training takes any time. It writes nothing."""
        batches = _iterate_inputs(self.model, *self._data, self._steps)
        first_batches = itertools.islice(batches, _PRECHECK_BATCH_COUNT)
        _estimate_updates(self.model, first_batches, **self._options)

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        # `on_test_begin` would be too early if `SwapEMAWeights` comes later in the list.
        if batch == 0:
            self.on_train_end()

    def on_train_end(self, logs: object = None) -> None:
        reestimate(self.model, *self._data, steps=self._steps, **self._options)


def _estimate_updates(
    model: keras.Layer, batches: Iterable[object], **options: Any
) -> list[tuple[Any, jax.Array]]:
    params, state = _get_values(model)
    new_state = functional.reestimate(model.stateless_call, params, state, batches, **options)
    triples = zip(model.non_trainable_variables, state, new_state, strict=True)
    return [(variable, new) for variable, old, new in triples if new is not old]


def _get_values(model: keras.Layer) -> tuple[list[jax.Array], list[jax.Array]]:
    params = [variable.value for variable in model.trainable_variables]
    return params, [variable.value for variable in model.non_trainable_variables]


def _iterate_inputs(
    model: keras.Layer, x: Any, y: object, batch_size: int, steps: int | None
) -> Iterator[object]:
    """Validates the arguments, and returns the model's input for each batch."""
    _models.require_model(model)
    _models.require_built(model)
    if isinstance(y, int):
        raise TypeError(f"y must be labels, as in fit, got {y}. Did you mean batch_size={y}?")
    validate_positive_int("batch_size", batch_size)
    if steps is not None:
        validate_positive_int("steps", steps)
    elif isinstance(x, keras.utils.PyDataset) and x.num_batches is None:
        raise ValueError("x is an infinite PyDataset, so steps must be a number, got None")
    inputs = getattr(model, "inputs", None)
    if isinstance(x, list | tuple) and inputs and len(keras.tree.flatten(x)) > len(inputs):
        if isinstance(x, list) or len(x) > 3:  # Keras would drop the extra arrays.
            raise ValueError(
                f"x has {len(keras.tree.flatten(x))} arrays, but the model has {len(inputs)} "
                "inputs. Pass a list of batches as a generator: (batch for batch in x) for "
                "(inputs, labels) pairs, or ((batch,) for batch in x) for inputs alone."
            )
        x = next(iter(x))  # It is `(x, y)`, as `validation_data` takes it.
    batches = iterate_epoch(x, batch_size, steps)
    return (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches)
