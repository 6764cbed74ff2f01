"""HTTP plumbing: typed routes that describe themselves, problem+json, and capped requests."""

from proxy.web.openapi import describe
from proxy.web.problems import Problem
from proxy.web.routes import Route, Routes, bearer_token, parse
from proxy.web.site import create_site

__all__ = ["Problem", "Route", "Routes", "bearer_token", "create_site", "describe", "parse"]
