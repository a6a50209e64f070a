"""The `file://` feed, which presents the recordings that appear in a directory as one live stream.

    watcher -> file_queue -> timeline -> reader -> server -> the daemon's shared memory

`watcher` finds new and changed files, and `file_queue` waits until each is complete. `timeline`
decides how a file continues the stream, and `reader` converts it to stream items. `server` runs
them in the intake process. No module writes to the directory.
"""
