"""Wrote this directory's checkpoints, with commit c9dc7ab installed. Never regenerate them."""

from pathlib import Path

from tests.checkpoints.writer import write_checkpoints
from tests.support.checkpoint_layers import FORMAT_3

write_checkpoints(FORMAT_3, Path(__file__).parent)
