"""Wrote this directory's checkpoints, with commit fb54d18 installed. Never regenerate them."""

from pathlib import Path

from tests.checkpoints.writer import write_checkpoints
from tests.support.checkpoint_layers import FORMAT_2

write_checkpoints(FORMAT_2, Path(__file__).parent)
