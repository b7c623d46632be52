"""Traces a model with its layers intercepted, runs the batches, and returns what each layer saw."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.types import Statistics, get_compute_dtype
from jaxbn._layers.collection import IS_COLLECTING, Observation, StateCodec
from jaxbn._statistics.analysis import CallSite, JaxprAnalysis
from jaxbn._statistics.batches import iterate_batches
from jaxbn._statistics.interpreter import Interpreter, TableEntry, make_empty_table, slice_table
from jaxbn._statistics.layers import TrainingEvidence, find_training_evidence, resolve_layers
from jaxbn._statistics.model import Mode, ModelSpec
from jaxbn._statistics.shuffling import ShufflingTest
from jaxbn._utils import hooks, paths
from jaxbn._utils.cache_keys import HashablePytree, WeakFunction

_UNPACKING_HINT = (
    "If it takes only a part, pass that, as in (x for x, _ in batches), or for a Flax model unpack "
    "it: method=lambda model, batch: model(batch[0])."
)


class LayerStatistics(NamedTuple):
    """A layer's stored and observed statistics, as NumPy arrays in the stored mean's shape."""

    path: str
    site: CallSite  # Its first call.
    frozen: np.ndarray  # For each member of its stack.
    codec: StateCodec
    variables: Any  # As its library stores them.
    stored: Statistics
    observed: Observation


class ModelStatistics(NamedTuple):
    layers: list[LayerStatistics]  # In the order that they run.
    skipped: dict[str, tuple[str, ...]]  # The flags of each path that was not measured.
    evidence: TrainingEvidence
    shuffling: ShufflingTest


def collect_statistics(
    spec: ModelSpec,
    batches: Iterable[object],
    keep_layers: paths.Where,
    include_layers: paths.Where,
) -> ModelStatistics:
    traced, arrays = _trace_model(spec)
    batches = iterate_batches(batches)
    batch = next(batches)

    def analyze_training(mode: Mode) -> JaxprAnalysis | None:
        try:
            return traced.analyze_call(mode, arrays, batch)
        except Exception as error:
            if keep_layers is not None:
                return None
            raise ValueError(
                "the model failed in training mode, which is traced to find its frozen layers. "
                "Name them instead, as keep_layers, or pass keep_layers=[] if there are none. "
                f"It raised {type(error).__name__}: {error}"
            ) from error

    analysis = traced.analyze_call("given", arrays, batch)
    _require_unstacked_batch(analysis, batch)
    evidence = find_training_evidence(spec, analysis, analyze_training)
    layers, skipped = resolve_layers(
        spec, analysis, evidence.untrained, keep_layers, include_layers
    )
    entries, dtypes, size = {}, {}, 0
    for _, site, shape, frozen in layers:
        index, call_modes = site.mean_index, evidence.call_modes.get(site.mean_index, ())
        entries[index] = TableEntry(size, math.prod(shape), tuple(frozen.flat), call_modes)
        means = (call.observation.accumulator.moments.mean for call in analysis.calls[index])
        dtypes[index] = get_compute_dtype(*(mean.aval.dtype for mean in means))
        size += entries[index].size

    table = make_empty_table(size, get_compute_dtype(*dtypes.values()))
    step_fn, shuffling = traced.compile_step(tuple(entries.items())), ShufflingTest()
    for batch in itertools.chain([batch], batches):  # noqa: B020
        shuffling.add_batch(batch)
        # Waiting keeps a fast loader from queueing batches in memory.
        table = step_fn(jax.block_until_ready(table), arrays, batch)

    table, leaves, results = jax.device_get(table), jax.tree.leaves(spec.variables), []
    for path, site, shape, frozen in layers:
        if path not in skipped:
            codec = site.metadata.codec or StateCodec()
            variables = jax.tree.map(lambda i: np.asarray(leaves[i]), site.variables)
            stored = jax.tree.map(np.asarray, codec.read_state(variables))
            observed = slice_table(table, entries[site.mean_index], shape, dtypes[site.mean_index])
            results.append(LayerStatistics(path, site, frozen, codec, variables, stored, observed))
    return ModelStatistics(results, skipped, evidence, shuffling)


def _require_unstacked_batch(analysis: JaxprAnalysis, batch: object) -> None:
    """Flax's layers call `jnp.asarray`, which stacks a pair `(x, y)` whose shapes are equal."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return
    dataflow = analysis.dataflow
    parts = dataflow.root.inputs[-len(batch) :]
    for node in dataflow.iterate_nodes():
        if (
            node.equation.primitive.name in ("stack", "concatenate")
            and node.params.get("axis", node.params.get("dimension")) == 0
            and node.outputs[0].aval.shape == (len(parts), *parts[0].aval.shape)
            and [dataflow.find_source(value).value for value in node.inputs] == parts
        ):
            raise ValueError(
                f"each batch is a {type(batch).__name__} of {len(batch)} arrays, and the model "
                f"stacks them into one input. {_UNPACKING_HINT} If it is meant to stack them, do "
                "that in the loader."
            )


class _TracedModel:
    """A model without its arrays, which each method takes. It caches its traces."""

    def __init__(self, key: HashablePytree[Any]) -> None:
        self._spec, self._tree, self._static_leaves = key.value
        self._jitted = jax.jit(self._apply_model, static_argnums=0)
        leaves = {
            i: leaf for i, leaf in enumerate(self._spec.leaves) if self._static_leaves[i] is None
        }
        self._analyze_jaxpr = functools.cache(functools.partial(JaxprAnalysis, leaves=leaves))
        self.compile_step = functools.cache(self.compile_step)
        # The traces hold whatever the model closes over, so they are dropped when it is.
        functions = (*self._static_leaves, self._spec.mask_fn)
        owners = [function.owner() for function in functions if isinstance(function, WeakFunction)]
        self._finalizers = [weakref.ref(owner, lambda _: vars(self).clear()) for owner in owners]

    def analyze_call(self, mode: Mode, arrays: list[Array], batch: object) -> JaxprAnalysis:
        traced = self._jitted.trace(mode, arrays, batch)
        return self._analyze_jaxpr(traced.jaxpr, traced.out_tree)

    def compile_step(
        self, entries: tuple[tuple[int, TableEntry], ...]
    ) -> Callable[..., Observation]:
        """Returns a jitted function that adds one batch to the table."""

        def run_step(table: Observation, arrays: list[Array], batch: object) -> Observation:
            analysis = self.analyze_call("given", arrays, batch)
            if new := analysis.calls.keys() - dict(entries).keys():
                names = paths.format_paths([self._spec.leaves[index].path for index in new])
                raise ValueError(f"the first batch did not reach {names}, but a later one does")
            interpreter, inputs = Interpreter(analysis, dict(entries)), (arrays, batch)
            return interpreter.run_graph(analysis.dataflow.root, jax.tree.leaves(inputs), table)[1]

        return jax.jit(run_step)

    def _apply_model(self, mode: Mode, arrays: list[Array], batch: object) -> tuple[Any, Any]:
        """Returns the user's mask, and any new variables by leaf index."""
        remaining = iter(arrays)
        leaves = (next(remaining) if leaf is None else leaf for leaf in self._static_leaves)
        variables, settings = self._tree.unflatten(leaves)
        mask = self._spec.mask_fn and jnp.asarray(self._spec.mask_fn(batch))
        with contextlib.ExitStack() as stack:
            for intercept_layers in hooks.find_hooks("intercept_layers"):
                for context in intercept_layers(mode != "given"):
                    stack.enter_context(context)
            stack.enter_context(IS_COLLECTING(True))
            try:
                return mask, self._spec.apply_fn(settings, variables, batch, mode)
            except (AttributeError, TypeError, ValueError) as error:
                if not isinstance(batch, tuple | list | Mapping):
                    raise
                raise (ValueError if isinstance(error, ValueError) else TypeError)(
                    f"{error}\nThe model got each batch whole, as a {type(batch).__name__}. "
                    f"{_UNPACKING_HINT}"
                ) from error


def _trace_model(spec: ModelSpec) -> tuple[_TracedModel, list[Array]]:
    """Returns the model, from a cache if it is unchanged, and the arrays that it takes."""
    leaves, tree = jax.tree.flatten((jax.tree.map(_to_jax_array, spec.variables), spec.settings))
    static_leaves = [None if isinstance(leaf, Array) else leaf for leaf in leaves]
    key = HashablePytree((spec._replace(variables=None, settings=None), tree, static_leaves))
    return _get_cached_model(key), [leaf for leaf in leaves if isinstance(leaf, Array)]


def _to_jax_array(leaf: Any) -> object:
    """Converts NumPy arrays and array wrappers, such as Keras's variables."""
    if isinstance(leaf, np.ndarray):
        return jax.device_put(leaf)
    return leaf.__jax_array__() if hasattr(type(leaf), "__jax_array__") else leaf


_get_cached_model = functools.lru_cache(maxsize=16)(_TracedModel)
