"""One run: traffic, a schedule of faults, and the history of it all."""

import random
import time
from statistics import median_low

from tests.faults.history import FAILED, Fault, History
from tests.faults.schedule import ON_A_BROKER
from tests.faults.stage import BYSTANDER, SHOP, Stage, Stuck, await_all
from tests.faults.traffic import Traffic

_SWITCH = f"/api/projects/{SHOP}/switch"
_WITHOUT_GHOSTS = {"embedded", "kafka"}


def run(folder, backends, steps, seed, grace=30, report=lambda step: None):
    """Returns the history, which is also left in `folder` beside the proxy's log."""
    history = History()
    with Stage(folder, backends) as stage:
        stage.open()
        try:
            _Scenario(stage, history, seed).play(steps, grace, report)
        except Stuck as stuck:
            history.stalls.append(f"after {history.faults[-1:]}: {stuck}")
        finally:
            history.save(folder / "history.json")
            stage.proxy.check_log()
    return history


class _Scenario:
    def __init__(self, stage, history, seed):
        self._stage, self._history, self._seed = stage, history, seed
        self._random = random.Random(seed)

    def play(self, steps, grace, report):
        history, port = self._history, self._stage.proxy.ports["stomp"]
        # Some connections and threads are made on first use, so the count starts after a calm
        # spell on each backend.
        with Traffic(port, history, self._seed) as traffic:
            traffic.start()
            for backend in [step.switch_to for step in steps if step.switch_to][:2]:
                self._begin_switch(backend)
                self._finish_switch()
                traffic.flow()
            traffic.drain(grace)
        history.resources_before = self._usual_resources()
        with Traffic(port, history, self._seed) as self._traffic:
            self._traffic.start()
            self._traffic.pile_up()
            for step in steps:
                report(step)
                self._take(step)
            self._traffic.drain(grace)
        history.resources_after = self._least_resources(grace, history.resources_before)

    def _usual_resources(self):
        """Medians, because a periodic task has no timer for the moment in which it works."""
        samples = []
        for _ in range(20):
            time.sleep(0.1)
            samples.append(self._stage.resources())
        settled = samples[10:]
        return {name: median_low(each[name] for each in settled) for name in settled[0]}

    def _least_resources(self, seconds, goal):
        """Timers come and go, so each count is the lowest seen."""
        deadline, least = time.monotonic() + seconds, self._stage.resources()
        while time.monotonic() < deadline:
            if all(least[name] <= goal[name] for name in goal):
                break
            time.sleep(0.1)
            least = {name: min(n, least[name]) for name, n in self._stage.resources().items()}
        return least

    def _take(self, step):
        if step.switch_to:
            self._begin_switch(step.switch_to)
        time.sleep(step.delay)
        tenants, in_switch = self._tenants(step), bool(step.switch_to)
        involved = set(self._stage.brokers) if in_switch else {step.backend, self._stage.home}
        ghost = step.abandons_a_connection and bool(involved - _WITHOUT_GHOSTS)
        fault = Fault(step.kind, step.backend, tenants, in_switch, ghost, time.monotonic())
        self._history.faults.append(fault)
        getattr(self, "_" + step.kind.replace("-", "_"))(step)
        if step.switch_to:
            self._finish_switch()
        self._traffic.flow()
        fault.ended = time.monotonic()

    def _tenants(self, step):
        elsewhere = step.kind in (*ON_A_BROKER, "fill-disk") and step.backend != self._stage.home
        return (SHOP,) if elsewhere or step.kind == "kill-consumer" else (SHOP, BYSTANDER)

    def _begin_switch(self, backend):
        await_all("asking for a switch", lambda: self._refusal("", backend=backend))

    def _finish_switch(self):
        await_all("the switch", self._not_flipped)
        await_all("finishing the switch", lambda: self._refusal("/finish"))

    def _refusal(self, path, **body):
        answer = self._stage.admin.post(_SWITCH + path, json=body)
        return [] if answer.is_success else [answer.text]

    def _not_flipped(self):
        answer = self._stage.admin.get(_SWITCH)
        return [] if answer.json().get("phase") == "linger" else [answer.text]

    # The faults

    def _kill_proxy(self, step):
        self._stage.proxy.restart()

    def _freeze_proxy(self, step):
        _freeze(self._stage.proxy, step.seconds)

    def _kill_consumer(self, step):
        victims = self._random.sample(self._traffic.mortal, 3)
        for each in victims:
            each.doomed = True
        await_all("taking messages to die with", lambda: [v for v in victims if v.doomed])

    def _kill_broker(self, step):
        self._stage.brokers[step.backend].kill()
        self._restart_broker(step)

    def _restart_broker(self, step):
        self._stage.brokers[step.backend].restart()

    def _freeze_broker(self, step):
        _freeze(self._stage.brokers[step.backend], step.seconds)

    def _reset_link(self, step):
        """The stall before it makes sure that requests, or only their answers, are lost."""
        relay = self._stage.relays[step.backend]
        relay.stall(requests=self._random.random() < 0.5)
        time.sleep(min(step.seconds, 1))
        relay.reset()

    def _cut_link(self, step):
        with self._stage.relays[step.backend].half_open():
            time.sleep(min(step.seconds, 3))

    def _stall_link(self, step):
        relay = self._stage.relays[step.backend]
        relay.stall()
        time.sleep(step.seconds)
        relay.resume()

    def _fill_disk(self, step):
        began = time.monotonic()

        def no_refusal():
            sends = list(self._history.sends.values())
            refused = any(each.outcome == FAILED and each.answered > began for each in sends)
            return [] if refused else ["no send was refused"]

        with self._stage.full_disk():
            if not step.switch_to:  # in a switch, sends may be going to the other backend
                await_all("filling the disk", no_refusal)
            time.sleep(min(step.seconds, 3))


def _freeze(process, seconds):
    process.freeze()
    time.sleep(seconds)
    process.thaw()
