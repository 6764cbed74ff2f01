// Choosing a backend, seeing the dry run, and starting the switch.

import { h, keyedList, setText } from "./dom.js";
import { kindOf } from "./flow.js";
import { count, sum } from "./format.js";
import { checkbox, facts, field, form, notice, submit } from "./forms.js";
import { liveTable, numberColumn, textColumn } from "./table.js";

function planView(plan, start) {
  const force = checkbox("Switch even so, and leave these behind");
  force.input.required = true;
  const table = liveTable({
    noun: "planned queues",
    keyOf: (queue) => queue.name,
    empty: "There are no queues to move.",
    columns: [
      textColumn("Queue", (queue) => queue.name, "name"),
      numberColumn("Messages", (queue) => queue.depth),
      numberColumn("Native consumers", (queue) => queue.native_consumers),
    ],
  });
  table.show(plan.queues);
  const uncounted = plan.queues.some((queue) => queue.depth === null);
  const summary = [
    h("h3", `Dry run: ${plan.source} → ${plan.target}`),
    facts([
      ["Queues", count(plan.queues.length)],
      ["Messages", count(sum(plan.queues, "depth")) + (uncounted ? " or more" : "")],
      ["Exchanges", count(plan.exchanges)],
      ["Bindings", count(plan.bindings)],
      ["Delayed", count(plan.delayed)],
    ]),
    ...plan.obstacles.map((text) => notice("bad", text).element),
    ...plan.warnings.map((text) => notice("warn", text).element),
    plan.obstacles.length > 0 && force.element,
    plan.obstacles.length + plan.warnings.length === 0 &&
      h("p.quiet", "Nothing stands in the way."),
  ];
  const act = () => start(plan.target, force.input.checked);
  const decision = form(act, summary, [submit(`Start the switch to ${plan.target}`)]);
  return h("div.plan", decision, table.element);
}

/** `start(backend, force)` begins the switch. */
export function switchPlanner(api, start) {
  const result = h("div");
  const clear = () => result.replaceChildren();
  const target = h("select", { required: true, onchange: clear });
  const intro = h("p");
  const showTargets = keyedList(
    target,
    (broker) => broker.name,
    (broker) => ({
      element: h("option", { value: broker.name }, `${broker.name} (${kindOf(broker)})`),
      update() {},
    }),
  );

  async function dryRun() {
    clear();
    const plan = await api.post(["switch", "plan"], { body: { backend: target.value } });
    if (plan.target === target.value) result.append(planView(plan, start));
  }

  const chooser = form(dryRun, [field("Move to", target)], [submit("Plan", "plain")]);

  function show(backend, brokers) {
    const others = brokers.filter((broker) => broker.name !== backend);
    showTargets(others);
    chooser.hidden = !others.length;
    const advice = others.length
      ? "A switch moves its queues while its clients stay connected. Planning changes nothing."
      : "Configure another backend to have somewhere to switch to.";
    setText(intro, `${api.id} is on ${backend}. ${advice}`);
  }

  return { element: h("div", h("div.chooser", intro, chooser), result), show, clear };
}
