"""Experiments and benchmarks for jaxbn. Run `python -m experiments --help`."""


class InputError(Exception):
    """Invalid user input. The command line prints it as one line, without a traceback."""
