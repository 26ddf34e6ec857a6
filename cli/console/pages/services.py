"""The page that lists the processors, the policies, the API, the subscribers and the sinks."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....streams.admin.services import MAX_LAG_SECONDS
from ..health_messages import build_services_page_messages
from ..renderer import Renderer
from ..start_commands import find_start_command


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/services", partial(_render_services, renderer))]


def _render_services(renderer: Renderer, request: Request) -> Response:
    tenants = {tenant for tenant, _ in renderer.sampler.lanes}
    return renderer.render_page(
        request,
        "services",
        sampler=renderer.sampler,
        messages=build_services_page_messages(renderer.sampler),
        find_start_command=partial(
            find_start_command, renderer.settings.namespace, tenants=tenants
        ),
        max_lag_seconds=MAX_LAG_SECONDS,
    )
