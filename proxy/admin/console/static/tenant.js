// One tenant: its charts, and its tabs.

import { poller, tenantApi } from "./api.js";
import { lineChart, record } from "./chart.js";
import { connectionsPanel } from "./connections.js";
import { h, setAttribute, setText } from "./dom.js";
import { count, rate, sum } from "./format.js";
import { facts, notice } from "./forms.js";
import { queuesPanel } from "./queues.js";
import { switchPanel } from "./switch.js";

const TABS = { queues: "Queues", connections: "Connections", switch: "Switch" };
const TOTALS = {
  published: "Sent",
  acknowledged: "Acknowledged",
  requeued: "Requeued",
  dead_lettered: "Dead-lettered",
  dropped: "Dropped",
  refused: "Refused",
};

/** `history` holds the samples of `rates` and `depths`, and outlives the view. */
export function tenantView(id, history, changed) {
  let latest, current;
  const api = tenantApi(id);
  const rates = lineChart("Messages a second", ["In", "Out"], rate);
  const depths = lineChart("Messages in queues", ["Waiting", "Unacked"], count);

  function showQueues(queues) {
    const unknown = queues.length
      ? queues.every((queue) => queue.depth === null)
      : !latest.tenant.ready;
    record(history.depths, [unknown ? null : sum(queues, "depth"), sum(queues, "unacknowledged")]);
    depths.show(history.depths);
    panels.queues.show(queues);
    setText(badges.queues, count(queues.length));
  }

  function missQueues(failure) {
    record(history.depths, [null, null]);
    depths.show(history.depths);
    panels.queues.fail(failure);
  }

  const queuePolling = poller(() => api.get(["queues"]), showQueues, missQueues);
  const panels = {
    queues: queuesPanel(api, queuePolling.start),
    connections: connectionsPanel(api),
    switch: switchPanel(api, () => latest, changed),
  };
  const each = (names, make) => Object.fromEntries(Object.keys(names).map((n) => [n, make(n)]));
  const badges = each(TABS, () => h("span.tag"));
  const links = each(TABS, (tab) =>
    h("a", { href: `#${encodeURIComponent(id)}/${tab}` }, TABS[tab], badges[tab]),
  );
  const totals = each(TOTALS, () => h("span"));
  const place = h("span.quiet");
  const outage = notice("bad");
  const stage = h("div");
  const counters = facts(Object.entries(TOTALS).map(([name, title]) => [title, totals[name]]));
  counters.title = "Since each proxy started";

  function show(tenant, brokers, wantedTab) {
    latest = { tenant, brokers };
    const tab = Object.hasOwn(TABS, wantedTab)
      ? wantedTab
      : (current ?? (tenant.source ? "switch" : "queues"));
    if (tab !== current) {
      panels[current]?.stop?.();
      current = tab;
      stage.replaceChildren(panels[tab].element);
      panels[tab].start?.();
      for (const name in links) setAttribute(links[name], "aria-current", name === tab && "page");
    }
    outage.say(
      tenant.ready
        ? ""
        : "Its backend is away. Depths are unknown, and queues may be missing from the list.",
    );
    setText(place, `on ${tenant.backend}`);
    setText(badges.connections, count(tenant.connections));
    setText(badges.switch, tenant.source ? tenant.phase : "");
    for (const name in totals) setText(totals[name], count(tenant.totals[name]));
    rates.show(history.rates);
  }

  function stop() {
    queuePolling.stop();
    panels[current].stop?.();
  }

  depths.show(history.depths);
  queuePolling.start();
  const element = h(
    "section.tenant",
    { "aria-label": `Tenant ${id}` },
    h("header", h("h2", id), place, counters),
    outage.element,
    h("div.charts", rates.element, depths.element),
    h("div.card", h("nav.tabs", { "aria-label": "Views" }, Object.values(links)), stage),
  );
  return { id, element, show, stop };
}
