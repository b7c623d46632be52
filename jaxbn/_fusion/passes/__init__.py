"""The passes that rewrite a layer and its neighbors, one in each file.

A pass edits the graph and returns a description of the change. If a precondition does not hold,
it raises `UnsupportedPatternError`, and the graph computes what it did before. `rewrite_jaxpr`
sets their order.
"""
