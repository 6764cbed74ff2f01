// The Switch tab: the planner while a tenant is settled, and the progress while it is not.

import { poller } from "./api.js";
import { h } from "./dom.js";
import { notice } from "./forms.js";
import { switchPlanner } from "./switch-plan.js";
import { switchProgress } from "./switch-progress.js";

/** `overview()` gives the latest `{tenant, brokers}`, and `changed()` has them read again. */
export function switchPanel(api, overview, changed) {
  const [outcome, error] = [notice("ok"), notice("bad")];
  const planner = switchPlanner(api, (backend, force) => order([], { backend, force }));
  const progress = switchProgress(order);
  const stage = h("div", h("p.placeholder", "Loading…"));
  const element = h("div", { tabindex: -1 }, outcome.element, error.element, stage);

  async function order(path, body, describe) {
    const answer = await api.post(["switch", ...path], { body });
    outcome.say(describe?.(answer));
    changed();
    polling.start();
  }

  function show(status) {
    const { tenant, brokers } = overview();
    const hadFocus = element.contains(document.activeElement);
    const view = status.source === null ? planner : progress;
    if (view === planner) planner.show(status.backend, brokers);
    else progress.show(status, Boolean(tenant.backends[status.target]));
    if (stage.firstChild !== view.element) {
      planner.clear();
      stage.replaceChildren(view.element);
    }
    error.say(view === planner ? status.problem : null);
    // The button that had the focus may have gone with its phase.
    const lostFocus = !element.contains(document.activeElement) || document.activeElement.hidden;
    if (hadFocus && lostFocus) element.focus({ preventScroll: true });
  }

  const fail = (failure) => error.say(`Cannot read the switch: ${failure.message}`);
  const polling = poller(() => api.get(["switch"]), show, fail);
  return { ...polling, element };
}
