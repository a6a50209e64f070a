"""Verifies that each channel's samples are valid, and that its sensitivity is as commissioned.

`sampler.py` summarises a stream about once a second, and `monitor.py` compares each summary with
the baseline. Neither uses a clock or a disk, so live feeds and recordings give the same result.
"""
