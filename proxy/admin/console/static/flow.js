// The picture of clients, tenants and backends.

import { button, h, keyedList, setAttribute, setText, svg } from "./dom.js";
import { count, plural, rate } from "./format.js";

const FEW_TENANTS = 6;
const BEND = 22;
const KINDS = {
  amqp: "RabbitMQ",
  amqps: "RabbitMQ",
  activemq: "ActiveMQ",
  activemqs: "ActiveMQ",
  artemis: "Artemis",
  artemiss: "Artemis",
  kafka: "Kafka",
  zeromq: "ZeroMQ",
  embedded: "Embedded",
};

export const kindOf = (broker) => KINDS[broker.kind] ?? broker.kind;

function tenantHealth(tenant) {
  if (!tenant.ready) return ["bad", "Backend away"];
  if (tenant.phase === "settled") return ["ok", "Ready"];
  return ["busy", tenant.phase === "linger" ? "Flipped" : "Switching"];
}

function backendHealth(name, tenants) {
  const users = tenants.filter((tenant) => Object.hasOwn(tenant.backends, name));
  const problem = users.map((tenant) => tenant.backends[name]).find(Boolean);
  if (problem) return ["bad", "Away", problem];
  return users.length
    ? ["ok", "Connected", plural(users.length, "tenant")]
    : ["idle", "Not in use"];
}

function node(tag, attributes = {}) {
  const [name, state, detail] = [h("b"), h("span.state"), h("small")];
  const element = h(`${tag}.node`, attributes, name, state, detail);
  function set(title, [tone, word], details) {
    setText(name, title);
    setText(state, word);
    setText(detail, details);
    element.dataset.tone = tone;
    element.title = `${title}\n${details}`;
  }
  return { element, set };
}

function tenantRow({ id }) {
  const [connections, subscriptions] = [h("b"), h("small")];
  const noun = h("span");
  const clients = h("div.node.clients", h("span", connections, " ", noun), subscriptions);
  const { element: link, set } = node("a", { href: `#${encodeURIComponent(id)}` });
  function update(tenant) {
    setText(connections, count(tenant.connections));
    setText(noun, tenant.connections === 1 ? "connection" : "connections");
    setText(subscriptions, plural(tenant.subscriptions, "subscription"));
    const { published, delivered } = tenant.rates;
    set(id, tenantHealth(tenant), `${rate(published)}/s in · ${rate(delivered)}/s out`);
  }
  return { element: h("li", clients, link), update, clients, link };
}

function backendNode() {
  const { element, set } = node("li");
  function update({ broker, health }) {
    set(broker.name, health, [kindOf(broker), health[2]].filter(Boolean).join(" · "));
  }
  return { element, update };
}

/** The chosen tenant, then those in trouble, then those on the move; still in order of name. */
function worthShowing(tenants, chosen) {
  const weight = (t) => 4 * (t.id === chosen) + 2 * !t.ready + (t.phase !== "settled");
  const kept = new Set(tenants.toSorted((a, b) => weight(b) - weight(a)).slice(0, FEW_TENANTS));
  return tenants.filter((tenant) => kept.has(tenant));
}

/** Each backend goes level with its tenants, so that few wires cross. */
function untangled(brokers, tenants) {
  const level = ({ name }) => {
    const rows = tenants.flatMap((tenant, row) =>
      Object.hasOwn(tenant.backends, name) ? [row] : [],
    );
    return rows.length ? rows.reduce((a, b) => a + b) / rows.length : tenants.length;
  };
  return brokers.toSorted((a, b) => level(a) - level(b));
}

export function flowPicture() {
  let latest, tenants, rows, nodes;
  let everyTenant = false;

  const tenantList = h("ul.tenants", { "aria-label": "Tenants" });
  const backendList = h("ul.backends", { "aria-label": "Backends" });
  const wires = svg("svg", { class: "wires", "aria-hidden": "true" });
  const more = button(
    "",
    () => {
      everyTenant = !everyTenant;
      show(...latest);
    },
    "link",
  );
  const titles = ["Clients", "Tenants", "Backends"].map((title) => h("span", title));
  const picture = h("div.picture", wires, tenantList, backendList);
  const showTenants = keyedList(tenantList, (tenant) => tenant.id, tenantRow);
  const showBackends = keyedList(backendList, ({ broker }) => broker.name, backendNode);
  const showWires = keyedList(
    wires,
    (wire) => wire.key,
    () => {
      const element = svg("path");
      const update = ({ d, kind }) => {
        element.setAttribute("d", d);
        element.setAttribute("class", kind);
      };
      return { element, update };
    },
  );

  function edges(element) {
    const [box, origin] = [element.getBoundingClientRect(), picture.getBoundingClientRect()];
    const y = Math.round(box.top + box.height / 2 - origin.top);
    return { left: box.left - origin.left, right: box.right - origin.left, y };
  }

  function across(from, to) {
    const half = (from.right + to.left) / 2;
    return `M${from.right} ${from.y}C${half} ${from.y} ${half} ${to.y} ${to.left} ${to.y}`;
  }

  function around(from, to) {
    const [x, out] = [from.right, from.right + BEND * 1.3];
    return `M${x} ${from.y}C${out} ${from.y} ${out} ${to.y} ${x + 2} ${to.y}`;
  }

  function wiresOf(tenant) {
    const { clients, link } = rows.get(tenant.id);
    const at = (name) => edges(nodes.get(name).element);
    const flowing = tenant.rates.published || tenant.rates.delivered ? "flowing" : "";
    const found = [[tenant.connections ? flowing : "faint", across(edges(clients), edges(link))]];
    for (const [name, problem] of Object.entries(tenant.backends)) {
      const kind = problem ? "broken" : name === tenant.backend ? flowing : "standby";
      if (nodes.has(name)) found.push([kind, across(edges(link), at(name))]);
    }
    if (nodes.has(tenant.source) && nodes.has(tenant.target)) {
      const to = at(tenant.target);
      found.push(["moving", around(at(tenant.source), to)]);
      found.push(["arrow", `M${to.right + 1} ${to.y}l8 -5v10z`]);
    }
    return found.map(([kind, d], index) => ({ key: `${index} ${tenant.id}`, kind, d }));
  }

  const drawWires = () => latest && showWires(tenants.flatMap(wiresOf));
  new ResizeObserver(drawWires).observe(picture);

  function show(all, brokers, chosen) {
    latest = [all, brokers, chosen];
    tenants = everyTenant ? all : worthShowing(all, chosen);
    rows = showTenants(tenants);
    for (const [id, row] of rows) setAttribute(row.link, "aria-current", id === chosen && "true");
    const withHealth = (broker) => ({ broker, health: backendHealth(broker.name, all) });
    nodes = showBackends(untangled(brokers, tenants).map(withHealth));
    more.hidden = all.length <= FEW_TENANTS;
    setText(more, everyTenant ? "Show fewer tenants" : `Show all ${count(all.length)} tenants`);
    drawWires();
  }

  const heads = h("div.heads", { "aria-hidden": "true" }, titles);
  return {
    element: h("section.flow.card", { "aria-label": "Overview" }, heads, picture, more),
    show,
  };
}
