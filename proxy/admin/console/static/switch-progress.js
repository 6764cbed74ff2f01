// A switch under way, queue by queue, and the ways to end it.

import { button, h, setAttribute, setText } from "./dom.js";
import { count, duration, plural, rate, since, sum } from "./format.js";
import { ask, checkbox, notice } from "./forms.js";
import { liveTable, numberColumn } from "./table.js";

const PHASES = {
  prepare: ({ target }) => `Making the queues, exchanges and bindings on ${target}.`,
  move: ({ source, target }) => `Carrying messages to ${target}. Sends still go to ${source}.`,
  flip: () => "Holding sends for a moment while the last messages cross.",
  linger: ({ source, target }) =>
    `Sends go to ${target}. Whatever still reaches ${source} is carried over until you finish.`,
};

const share = ({ moved, left }) => (left === null ? null : left ? moved / (moved + left) : 1);

function nameCell(td, { name }) {
  const problem = h("small.problem");
  td.append(name, problem);
  return (queue) => setText(problem, queue.problem ?? "");
}

function progressCell(td, { name }) {
  const [bar, figure] = [h("progress", { "aria-label": name }), h("span")];
  td.append(h("div.meter", bar, figure));
  return (queue) => {
    const done = share(queue);
    bar.value = done ?? 0;
    setText(figure, done === null ? "–" : `${Math.floor(done * 100)}%`);
  };
}

/** `order(path, body, describe)` posts to a route of the switch, and tells of its outcome. */
export function switchProgress(order) {
  let status;

  function askToFinish() {
    const { source, target } = status;
    const force = checkbox(`Even if ${source} is away or not empty, leaving messages on it`);
    ask({
      title: "Finish the switch?",
      text: `The last messages are carried to ${target}, and the proxy lets go of ${source}.`,
      fields: [force.element],
      verb: "Finish",
      act: () => order(["finish"], { force: force.input.checked }, () => `Switched to ${target}.`),
    });
  }

  function askToTurnBack() {
    const { source, target } = status;
    ask({
      title: "Turn back?",
      text: `The flip to ${target} is completed, to keep the order. Then all moves back to ${source}.`,
      verb: "Turn back",
      act: () => order([], { backend: source }),
    });
  }

  function askToAbort() {
    const { source, target } = status;
    const describe = ({ queues }) => {
      const stranded = Object.entries(queues).map(([name, left]) => `${name} (${count(left)})`);
      return `Back on ${source}. Stranded on ${target}: ${stranded.join(", ") || "none seen"}.`;
    };
    ask({
      title: "Abort the switch?",
      text: `The tenant goes on from ${source} at once. Messages already on ${target} stay there.`,
      verb: "Abort",
      danger: true,
      act: () => order(["abort"], {}, describe),
    });
  }

  const [title, totals] = [h("h3"), h("span.quiet")];
  const explanation = h("p.quiet", { role: "status" });
  const steps = Object.keys(PHASES).map((phase) => h("li", phase));
  const problem = notice("warn");
  const abort = button("Abort…", askToAbort, "risky");
  const turnBack = button("Turn back…", askToTurnBack);
  const finish = button("Finish…", askToFinish, "primary");
  const table = liveTable({
    noun: "moving queues",
    keyOf: (queue) => queue.name,
    empty: "No queue is being carried.",
    tools: [h("span.end", totals)],
    columns: [
      { title: "Queue", kind: "name", value: (queue) => queue.name, cell: nameCell },
      { title: "Progress", kind: "progress", value: share, numeric: true, cell: progressCell },
      numberColumn("Moved", (queue) => queue.moved, count, "minor"),
      numberColumn("Left", (queue) => queue.left),
      numberColumn("Rate/s", (queue) => queue.rate, rate, "minor"),
      numberColumn("Time left", (queue) => queue.seconds_left || null, duration, "minor"),
    ],
  });

  function show(fresh, targetIsAway) {
    status = fresh;
    const { phase, source, target, queues, turn_back: turning } = status;
    setText(title, `${source} → ${target}`);
    setText(
      explanation,
      (turning ? `Turning back to ${source} after the flip. ` : "") + PHASES[phase](status),
    );
    for (const step of steps)
      setAttribute(step, "aria-current", step.textContent === phase && "step");
    setText(totals, `${plural(sum(queues, "moved"), "message")} moved in ${since(status.started)}`);
    problem.say(status.problem);
    abort.hidden = !targetIsAway;
    turnBack.hidden = turning;
    finish.hidden = phase !== "linger" || turning;
    table.show(queues);
  }

  const phases = h("ol.steps", { "aria-label": "Phases" }, steps);
  const head = h(
    "div.switch-head",
    h("div", title, explanation),
    phases,
    h("div.buttons", abort, turnBack, finish),
  );
  return { element: h("div", head, problem.element, table.element), show };
}
