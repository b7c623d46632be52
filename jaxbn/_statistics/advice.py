"""The recommendations that a diagnosis can make, keyed by stable code."""

ADVICE = {
    "check inputs": "Look for NaN or infinity in the batches, and for diverged weights.",
    "check preprocessing": (
        "The statistics of the first norm, {path}, are {distance:.2g} standard deviations from the "
        "data's. Check that the inputs are preprocessed as in training."
    ),
    "save statistics": "Keep the statistics that each training step returns, and save them.",
    "unfreeze untrained": (
        "A frozen layer still has its initial mean of 0 and variance of 1, so it does not "
        "normalize its input. Load its pretrained statistics, or unfreeze it and train again."
    ),
    "restore frozen": "A frozen layer has invalid statistics. Restore a checkpoint or unfreeze it.",
    "reestimate": "Run reestimate, on shuffled batches of the training batch size.",
    "keep frozen": "Layers that training kept frozen must stay frozen: pass them as keep_layers.",
    "shuffle": (
        "The batch means differ significantly, as when the data is sorted by class. Shuffle it, "
        "in training and here, and diagnose again before you change anything."
    ),
    "pass mask": (
        "The model has a mask, but inference does not show whether this hand-written norm uses it "
        "in training. If it does, pass mask= to jaxbn.reestimate or jaxbn.diagnose, as in "
        "lambda x: x != 0. If it does not, pass mask=lambda x: True. With several masks, call "
        "once per mask, and pass the other norms as keep_layers."
    ),
    "raise max_steps": (
        "Training normalizes each time step separately, but time steps with different means share "
        "one set of statistics. Raise max_steps."
    ),
    "observe gradients": (
        "Call observe_gradients after each training step, or an online norm has no gradient "
        "averages for its backward pass."
    ),
    "use small-batch method": "For batches this small, train with axis_name, renorm or OnlineNorm.",
    "check constant input": "Every channel of a layer's input is constant: check the layer before.",
    "identify layers": (
        "These arrays may be batch norm statistics, but no recognized layer reads them. If they "
        "belong to a hand-written batch norm, pass it as include_layers, and call it at inference, "
        "outside shard_map, as (x - mean) / sqrt(var + epsilon) with mean and var in separate "
        "arrays. Otherwise pass them as keep_layers."
    ),
    "include input normalizer": (
        "A hand-written norm of the model's inputs is usually an observation normalizer. If it is "
        "a batch norm, pass it as include_layers, and otherwise as keep_layers."
    ),
    "reach all layers": (
        "Check that the call runs every layer (an auxiliary head may need training mode), and that "
        "no mask excludes all of a layer's inputs. "
        "Pass layers that are not meant to run as keep_layers."
    ),
}
STACKED_STATE_HINT = (
    "If vmap stacked the variables for an ensemble, map the model over that axis. If they are "
    "replicated for pmap, take one copy: jax.tree.map(lambda array: array[0], variables)."
)
