"""Runs an experiment through its command line."""

import json

import numpy as np
from PIL import Image

from experiments.__main__ import main


def run_experiment(command, output_directory):
    """Returns the saved results, after asserting that there is one figure and it is not blank."""
    main([*command.split(), "--out", str(output_directory)])
    (figure_path,) = output_directory.glob("*.png")
    with Image.open(figure_path) as image:
        assert np.std(image) > 0
    return json.loads(figure_path.with_suffix(".json").read_text())
