"""A client for the admin API that holds every answer to the OpenAPI description."""

import re

import httpx
from jsonschema import Draft202012Validator


class Admin:
    def __init__(self, proxy, token=None):
        self.proxy = proxy
        self.http = httpx.Client(
            base_url=proxy.url("admin"),
            headers={
                "Authorization": f"Bearer {token or proxy.admin_token}",
                "Connection": "close",
            },
            timeout=60,
            trust_env=False,
            verify=False,  # there is no TLS here, and loading the authorities is slow
        )
        headers = {"Authorization": f"Bearer {proxy.admin_token}"}
        self.description = self.http.get("/api/openapi.json", headers=headers).json()

    def request(self, method, path, **body):
        response = self.http.request(method, path, json=body or None)
        [operation] = [
            operations[method.lower()]
            for template, operations in self.description["paths"].items()
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), path.partition("?")[0])
        ]
        described = operation["responses"][
            "default" if response.is_error else str(response.status_code)
        ]
        if response.content:
            media = response.headers["content-type"]
            schema = described["content"][media]["schema"]
            validator = Draft202012Validator(
                schema | {"components": self.description["components"]}
            )
            validator.validate(response.json() if "json" in media else response.text)
        return response

    def __call__(self, method, path, **body):
        """The answer's JSON, which must tell of success."""
        response = self.request(method, path, **body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def refusal(self, method, path, **body):
        """The status and code of a request that must fail."""
        response = self.request(method, path, **body)
        assert response.is_error, response.text
        return response.status_code, response.json()["code"]
