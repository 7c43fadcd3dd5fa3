"""What the routes have done, for Prometheus."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from ...memory.weight_cache import CACHE

BUCKETS = (1, 2.5, 5, 10, 15, 20, 30, 45, 60, 90, 120, 300, 600, math.inf)


class Metrics:
    """Plain counts. The library is imported only to print them, so ComfyUI's start does not depend on it."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()
        self.pictures = self.in_flight = 0
        self._buckets = dict.fromkeys(BUCKETS, 0)
        self._seconds = 0.0

    def observe(self, pictures: int, seconds: float) -> None:
        self.pictures += pictures
        self._seconds += seconds
        self._buckets[next(bound for bound in BUCKETS if seconds <= bound)] += 1

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core, utils

        requests = core.CounterMetricFamily("h3_kiln_requests", "Picture requests.", labels=["route", "status"])
        for (route, status), count in sorted(self.requests.items()):
            requests.add_metric([route, str(status)], count)
        yield requests
        yield core.CounterMetricFamily("h3_kiln_pictures", "Pictures returned.", self.pictures)
        buckets = list(
            zip(map(utils.floatToGoString, BUCKETS), itertools.accumulate(self._buckets.values()), strict=True)
        )
        text = "Time of successful requests, waiting included."
        yield core.HistogramMetricFamily("h3_kiln_request_seconds", text, buckets, self._seconds)
        yield core.GaugeMetricFamily("h3_kiln_queue_depth", "Requests waiting or running.", self.in_flight)
        yield core.GaugeMetricFamily("h3_kiln_resident_bytes", "Weights held on the device.", CACHE.held())

    def response(self) -> web.Response:
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

        return web.Response(body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE_LATEST})
