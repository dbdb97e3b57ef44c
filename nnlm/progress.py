"""Progress bars that leave no trace in the program around them."""

import threading

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """tqdm's own leaves a thread running, and its lock settles `multiprocessing`'s start method for good."""

    monitor_interval = 0
    _lock = threading.RLock()
