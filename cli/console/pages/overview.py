"""The overview page."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..health_messages import build_health_messages
from ..renderer import Renderer
from ..svg_layout import build_plot, lay_out_lifecycle


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/", partial(_render_overview, renderer))]


def _render_overview(renderer: Renderer, request: Request) -> Response:
    sampler = renderer.sampler
    rate_samples, lag_samples = list(sampler.rate_samples), list(sampler.lag_samples)
    order_counts = sampler.order_counts
    used_names = {name for name, _ in order_counts}
    lifecycles = sampler.lifecycles
    visible_names = [name for name in lifecycles if name in used_names or not used_names]
    return renderer.render_page(
        request,
        "overview",
        sampler=sampler,
        messages=build_health_messages(sampler),
        rate=rate_samples[-1][1] if rate_samples and sampler.database_probe.is_current else None,
        lag=lag_samples[-1][1] if lag_samples and sampler.has_current_partitions else None,
        rate_plot=build_plot(rate_samples),
        lag_plot=build_plot(lag_samples),
        overdue_counts=sampler.overdue_counts,
        order_counts=order_counts,
        diagrams={name: lay_out_lifecycle(lifecycles[name]) for name in visible_names},
    )
