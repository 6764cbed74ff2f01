"""Drives the console by the roles and labels that a screen reader would give."""

from playwright.sync_api import expect

from tests.support.proxy import wait_until


class Console:
    def __init__(self, page, proxy, fragment):
        self.page, self.origin, self.token = page, proxy.url("admin"), proxy.admin_token
        self.requests, self.errors, self.allowed_errors = [], [], []
        page.on("request", lambda request: self.requests.append(request.url))
        self._unanswered = set()
        page.on("request", lambda request: self._unanswered.add(request))
        page.on("requestfinished", lambda request: self._unanswered.discard(request))
        page.on("requestfailed", lambda request: self._unanswered.discard(request))
        page.on("console", self._note)
        page.emulate_media(reduced_motion="reduce")
        page.clock.install()
        self.response = page.goto(f"{self.origin}/#{fragment}")

    def _note(self, message):
        if not any(words in message.text for words in self.allowed_errors):
            self.errors.append(message.text)

    def allow(self, *words):
        """Chromium itself logs each request that is refused or fails."""
        self.allowed_errors += words

    def sign_in(self):
        self.page.get_by_label("Admin token").fill(self.token)
        self.page.keyboard.press("Enter")
        expect(self.page.get_by_text("Live", exact=True)).to_be_visible()

    @property
    def dialog(self):
        return self.page.get_by_role("dialog").last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, *names):
        for name in names:
            self.button(name).click()

    def tab(self, name):
        self.page.get_by_role("navigation").get_by_role("link", name=name).click()

    def rows(self, table):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr")

    def cells(self, table):
        return self.rows(table).evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        )

    def node(self, column, name):
        nodes = self.page.get_by_role("list", name=column).get_by_role("listitem")
        return nodes.filter(has=self.page.get_by_text(name, exact=True))

    def says(self, text):
        expect(self.page.get_by_text(text).last).to_be_visible()

    def poll_until(self, condition):
        """Skip the pauses between polls, but never so that a request times out."""

        def polled():
            if not self._unanswered:
                self.page.clock.fast_forward(2000)
            return condition()

        wait_until(polled)

    def poll_for(self, locator, text):
        self.poll_until(lambda: any(text in each for each in locator.all_text_contents()))

    def tab_to(self, locator):
        expect(locator).to_be_visible()
        for _ in range(40):
            if locator.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {locator}")

    def fits(self):
        """Whether neither the page nor a dialog scrolls sideways."""
        return self.page.locator("html, dialog").evaluate_all(
            "all => all.every(element => element.scrollWidth <= element.clientWidth)"
        )
