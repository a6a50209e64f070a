"""The one path from a stream's samples to its scores, alarms and channel status.

`pipeline.py` defines it. The daemon supplies a site's detectors to it, and every offline caller
obtains one from `recording_pipeline.py`.
"""
