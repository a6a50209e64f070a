"""Front ends: the signal processing that turns samples into a network's input.

Each shipped model and each paper has its own module. `windowed` and `streaming` define the two
interfaces, and `base` defines what they share. `feature_extractor` runs a front end over contiguous
samples, and `framer` adds timestamps and the handling of gaps.
"""
