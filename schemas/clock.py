"""The wall clock in microseconds, the unit of stored times. The rules must not read this clock."""

import time


def get_current_micros() -> int:
    return time.time_ns() // 1000
