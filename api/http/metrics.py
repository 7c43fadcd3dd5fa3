"""What the routes have done, for Prometheus."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ...memory.weight_cache import CACHE

BUCKETS = (1, 2.5, 5, 10, 15, 20, 30, 45, 60, 90, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        ours = CollectorRegistry()  # the default one belongs to the whole process
        self._registry = ours
        self.in_flight = 0
        self.requests = Counter("h3_kiln_requests", "Picture requests.", ["route", "status"], registry=ours)
        self.pictures = Counter("h3_kiln_pictures", "Pictures returned.", registry=ours)
        text = "Time of successful requests, waiting included."
        self.seconds = Histogram("h3_kiln_request_seconds", text, buckets=BUCKETS, registry=ours)
        Gauge("h3_kiln_queue_depth", "Requests waiting or running.", registry=ours).set_function(lambda: self.in_flight)
        Gauge("h3_kiln_resident_bytes", "Weights held on the device.", registry=ours).set_function(CACHE.held)

    def response(self) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
