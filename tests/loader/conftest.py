import threading
import time

import pytest


@pytest.fixture
def workers_alive():
    """Those that this test started, after up to `patience` seconds for them to end."""
    earlier = set(threading.enumerate())

    def alive(patience=120):
        ours = [
            t for t in set(threading.enumerate()) - earlier if t.name.startswith(("gpuload-worker", "gpuload-fill"))
        ]
        deadline = time.monotonic() + patience
        for thread in ours:
            thread.join(max(0, deadline - time.monotonic()))
        return [thread for thread in ours if thread.is_alive()]

    return alive
