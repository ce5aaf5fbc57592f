"""Stands for the minutes between a real run's saves, in the demo and the benchmark."""

import time


def await_background_work() -> None:
    """Returns once this process is idle, or after 20 s. What a library still does after its save,
    such as preparing memory for the next, then slows no other save."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.2)
        if time.process_time() - used < 0.02:
            return
