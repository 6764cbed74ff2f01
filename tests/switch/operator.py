"""Does to a tenant what an operator would, through the admin API."""

import httpx

from tests.support.proxy import wait_until
from tests.support.stomp import PATIENCE


class Operator:
    def __init__(self, proxy, tenant="main"):
        self._url = f"{proxy.url('admin')}/api/projects/{tenant}/switch"
        self._headers = {"Authorization": f"Bearer {proxy.admin_token}"}

    def ask(self, path="", **body):
        return httpx.post(self._url + path, json=body, headers=self._headers, timeout=PATIENCE)

    def do(self, path="", **body):
        answer = self.ask(path, **body)
        assert answer.is_success, answer.text
        return answer.json()

    def status(self):
        answer = httpx.get(self._url, headers=self._headers, timeout=PATIENCE)
        return answer.raise_for_status().json()

    def wait_for_first_moves(self):
        wait_until(lambda: any(queue["moved"] for queue in self.status()["queues"]))

    def flipped(self, backend):
        def there():
            status = self.status()
            return (status["phase"], status["target"], status["turn_back"]) == (
                "linger",
                backend,
                False,
            )

        try:
            wait_until(there, timeout=2 * PATIENCE)
        except AssertionError:
            raise AssertionError(f"not flipped to {backend}: {self.status()}") from None

    def flip(self, backend, **options):
        self.do(backend=backend, **options)
        self.flipped(backend)

    def finish(self):
        """Clients may hold messages from the source for a moment yet."""
        try:
            wait_until(lambda: self.ask("/finish").is_success)
        except AssertionError:
            self.do("/finish")

    def switch(self, backend):
        self.flip(backend)
        self.finish()
