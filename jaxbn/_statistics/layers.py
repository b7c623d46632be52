"""Groups a model's calls into layers, and decides whose statistics may be replaced."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxbn._layers.collection import TRACKED_TAG
from jaxbn._statistics.analysis import CallSite, JaxprAnalysis
from jaxbn._statistics.model import Mode, ModelSpec, Role
from jaxbn._utils import paths


class Layer(NamedTuple):
    """One stored mean and variance. `scan` or `vmap` may have stacked several layers in them."""

    path: str
    site: CallSite  # Its first call.
    shape: tuple[int, ...]  # Of the stored mean.
    frozen: np.ndarray  # Has the shape of the stack, which is () for one layer.


class TrainingEvidence(NamedTuple):
    """What a model shows about a training step. Layers are identified by `mean_index`."""

    untrained: set[int]  # The leaves that it does not update.
    undecided: set[int]  # Layers at inference that no mode flag reaches, though others have one.
    call_modes: dict[int, tuple[bool, ...]]  # Whether each call of a layer trains.
    is_mode_known: bool  # Whether the whole model showed which of its layers train.


def find_training_evidence(
    spec: ModelSpec, given: JaxprAnalysis, analyze_fn: Callable[[Mode], JaxprAnalysis | None]
) -> TrainingEvidence:
    """`given` is the call that the user asked for, and `analyze_fn` traces it in another mode."""
    calls, training, undecided = given.calls, None, set()
    frozen = {i for i, leaf in enumerate(spec.leaves) if leaf.role is Role.FROZEN}
    frozen |= {i for i, sites in calls.items() if all(site.metadata.frozen for site in sites)}
    trained = {i for i, sites in calls.items() if any(s.metadata.updates_state for s in sites)}
    if "training" in spec.training_modes or given.find_tagged_leaves(TRACKED_TAG):
        training = analyze_fn("training")
    updates = training.updates if training else {}
    is_mode_known = bool(trained or frozen & calls.keys())
    is_mode_known |= any(map(updates.get, calls)) and not spec.has_lost_modes
    if "submodules" in spec.training_modes and len(calls) > 1 and not (trained or updates):
        inner = analyze_fn("submodules")
        # A submodule's flag may set only its dropout, so it counts if it makes some layer train.
        if inner and any(map(inner.updates.get, calls)):
            training, updates, undecided = inner, inner.updates, calls.keys() - inner.updates.keys()

    trained |= set(filter(updates.get, calls))
    untrained = {index for index, is_updated in updates.items() if not is_updated}
    # If no layer trains, the model is merely at inference, and that says nothing about any layer.
    if trained:
        untrained |= {i for i, sites in calls.items() if sites[0].metadata.training is not None}
    parameters = {i for i, leaf in enumerate(spec.leaves) if leaf.role is Role.PARAMETER}
    call_modes = {
        index: tuple(bool(site.metadata.training) for site in sites)
        for index, sites in (training or given).calls.items()
    }
    untrained = parameters | frozen | (untrained - trained - undecided)
    return TrainingEvidence(untrained, undecided, call_modes, is_mode_known)


def resolve_layers(
    spec: ModelSpec,
    analysis: JaxprAnalysis,
    untrained: set[int],
    keep_layers: paths.Where,
    include_layers: paths.Where,
) -> tuple[list[Layer], dict[str, tuple[str, ...]]]:
    """Returns the layers in the order that they run, and the flags of each path that is skipped."""

    def is_kept(*names: str) -> bool:
        return keep_layers is not None and any(paths.is_selected(keep_layers, n) for n in names)

    def is_included(path: str) -> bool:
        return include_layers is not None and paths.is_selected(include_layers, path)

    layer_paths = _name_layers(spec, [sites[0] for sites in analysis.calls.values()])
    norms = {analysis.get_leaf_index(n.statistics[0]): n for n in analysis.handwritten_norms}
    auxiliary = (leaf.path for leaf in spec.leaves if leaf.role is Role.AUXILIARY)
    auxiliary_parents = set(map(paths.get_parent_path, auxiliary))
    layers, member_paths, unproven_flags = [], [], {}
    for index, (site, *_) in analysis.calls.items():
        path, norm = layer_paths[index], norms.get(index)
        shape = analysis.dataflow.find_source(site.node.inputs[0]).value.aval.shape
        stack_shape = _get_stack_shape(shape, site)
        members = [format_member_path(path, member) for member in np.ndindex(stack_shape)]
        siblings = _find_sibling_paths(path, layer_paths) if site.metadata.freezes_siblings else []
        is_frozen = index in untrained or (norm and norm.is_frozen) or is_kept(path, *siblings)
        frozen = [bool(is_frozen or is_kept(member)) for member in members]
        if norm and not all(frozen):
            if path in auxiliary_parents:  # Its statistics cannot be written without that state.
                unproven_flags[path] = "not examined"
            elif not (norm.is_batch_norm or is_included(path)):
                unproven_flags[path] = "not examined" if norm.is_hidden else "input normalizer"
        layers.append(
            Layer(
                path,
                site,
                shape,
                np.reshape(np.logical_or(frozen, path in unproven_flags), stack_shape),
            )
        )
        member_paths += members

    explained = untrained.union(jax.tree.leaves([s.variables for s in analysis.sites.values()]))
    for index, norm in norms.items():  # Input normalizers whose formula is not a batch norm's.
        if not (index in explained or norm.is_hidden or norm.is_batch_norm):
            indices = list(map(analysis.get_leaf_index, norm.statistics))
            path = paths.get_common_parent(*(spec.leaves[i].path for i in (index, indices[-1])))
            path = path or spec.leaves[index].path
            unproven_flags[path] = "not examined" if is_included(path) else "input normalizer"
            explained.update(indices)
    leftovers = _find_leftover_paths(spec, analysis, explained, set(layer_paths.values()))
    unproven_flags = dict.fromkeys(leftovers, "not examined") | unproven_flags
    unreached = [p for p in spec.norm_paths if p not in (*layer_paths.values(), *leftovers)]

    all_paths = list(
        dict.fromkeys([*layer_paths.values(), *unproven_flags, *unreached, *member_paths])
    )
    if not all_paths:
        raise ValueError("the model has no batch norm")
    paths.require_selection("keep_layers", keep_layers, all_paths)
    paths.require_selection("include_layers", include_layers, all_paths)
    skipped = {path: ("frozen",) * is_kept(path) + ("not reached",) for path in unreached}
    return layers, skipped | {
        path: (flag,) for path, flag in unproven_flags.items() if not is_kept(path)
    }


def format_member_path(path: str, member: tuple[int, ...]) -> str:
    """Returns the path of one layer in a stack, such as "blocks/bn[2]"."""
    return path + "".join(f"[{index}]" for index in member)


def _name_layers(spec: ModelSpec, sites: list[CallSite]) -> dict[int, str]:
    """Names each layer by its statistics' parent or, if another layer shares that, by its mean."""
    names = {
        site.mean_index: site.metadata.path
        or paths.get_common_parent(
            *(spec.leaves[index].path for index in jax.tree.leaves(site.variables)[:2])
        )
        for site in sites
    }
    counts = collections.Counter(names.values())
    counts[""] += len(names) > 1 and "" not in spec.norm_paths  # The root holds the others too.
    return {i: name if counts[name] == 1 else spec.leaves[i].path for i, name in names.items()}


def _get_stack_shape(shape: tuple[int, ...], site: CallSite) -> tuple[int, ...]:
    """Returns the leading axes of the stored mean that one call does not see."""
    size = site.metadata.table_size or site.node.inputs[0].aval.size
    return next((shape[:n] for n in range(len(shape) + 1) if math.prod(shape[n:]) == size), ())


def _find_sibling_paths(path: str, layer_paths: dict[int, str]) -> list[str]:
    parent = paths.get_parent_path(path)
    return [other for other in layer_paths.values() if paths.get_parent_path(other) == parent]


def _find_leftover_paths(
    spec: ModelSpec, analysis: JaxprAnalysis, explained: set[int], layer_paths: set[str]
) -> list[str]:
    """Names the variables that look like statistics, but belong to no layer that was found."""
    names = set()
    for index, leaf in enumerate(spec.leaves):
        parent = paths.get_parent_path(leaf.path)
        is_unknown = leaf.role is Role.POSSIBLE_STATISTIC and parent not in spec.norm_paths
        if index not in explained and (is_unknown or index in analysis.statistic_like_indices):
            # A parent that is a layer, or the root, would not tell which variable is meant.
            names.add(leaf.path if parent in ("", *layer_paths) else parent)
    return sorted(names)
