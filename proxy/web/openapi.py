"""The OpenAPI description of some routes, made from the same models that serve them."""

import inspect
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter

from proxy import __version__
from proxy.web.problems import MEDIA_TYPE, ProblemDetails
from proxy.web.routes import JSON, Route, Routes


def describe(title: str, routes: Routes[Any], schemes: Mapping[str, Any]) -> dict[str, Any]:
    """`schemes` holds an OpenAPI security scheme for each `access` of the routes."""
    inputs: list[Any] = [("problem", "serialization", TypeAdapter(ProblemDetails))]
    for number, route in enumerate(routes.all):
        if "body" in route.hints:
            inputs.append((number, "validation", TypeAdapter(route.hints["body"])))
        if route.media == JSON and route.status != HTTPStatus.NO_CONTENT:
            inputs.append((number, "serialization", route.output))
    schemas, shared = TypeAdapter.json_schemas(inputs, ref_template="#/components/schemas/{model}")
    paths: dict[str, dict[str, Any]] = {}
    for number, route in enumerate(routes.all):
        operation = _operation(route)
        if body := schemas.get((number, "validation")):
            operation["requestBody"] = {"content": {JSON: {"schema": body}}}
        success: dict[str, Any] = {"description": HTTPStatus(route.status).phrase}
        if route.status != HTTPStatus.NO_CONTENT:
            output = schemas.get((number, "serialization"), {"type": "string"})
            success["content"] = {route.media: {"schema": output}}
        problem = {MEDIA_TYPE: {"schema": schemas["problem", "serialization"]}}
        operation["responses"] = {
            str(route.status): success,
            "default": {"description": "A refusal or a failure.", "content": problem},
        }
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": __version__},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": dict(schemes)},
    }


def _operation(route: Route) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n")
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if "query" in route.hints:
        query = route.hints["query"].model_json_schema()
        parameters += [
            {
                "name": name,
                "in": "query",
                "required": name in query.get("required", ()),
                "schema": s,
            }
            for name, s in query["properties"].items()
        ]
    return {
        "operationId": route.handler.__name__,
        "summary": summary,
        "description": description.strip(),
        "parameters": parameters,
        "security": [{route.access: []}] if route.access else [],
    }
