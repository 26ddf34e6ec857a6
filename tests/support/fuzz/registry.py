"""A mock schema registry that serves any text, including schemas that a real registry rejects."""

from tests.support.mock_registry import serve_registry


def serve_schemas(schemas):
    """Yields the registry URL. A schema's id is its index, and id 0 is Orderlane's schema."""
    schemas_by_path = {f"/schemas/ids/{index}": schema for index, schema in enumerate(schemas)}

    def get_response(path):
        if path.startswith("/subjects/"):
            return 200, {"id": 0}
        if path in schemas_by_path:
            return 200, {"schema": schemas_by_path[path]}
        return 404, {"error_code": 40403}

    return serve_registry(get_response)
