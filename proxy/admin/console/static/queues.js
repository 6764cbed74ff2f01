import { button, h } from "./dom.js";
import { count, rate } from "./format.js";
import { notice } from "./forms.js";
import { askToSend, openQueue } from "./messages.js";
import { liveTable, numberColumn } from "./table.js";

/** It is given its rows, which the depth chart needs too. `refresh` asks for fresh ones. */
export function queuesPanel(api, refresh) {
  const outcome = notice("ok");
  let latest, showInDrawer;

  function open(name) {
    showInDrawer = openQueue(
      api,
      latest.find((queue) => queue.name === name),
      refresh,
    );
    showInDrawer(latest);
  }

  function nameCell(td, { name }) {
    td.append(button(name, () => open(name), "link"));
  }

  function send() {
    outcome.say();
    askToSend(api, "/queue/", (sentence) => {
      outcome.say(sentence);
      refresh();
    });
  }

  const table = liveTable({
    noun: "queues",
    keyOf: (queue) => queue.name,
    empty: "No queues yet. One appears when a client sends to it or subscribes.",
    tools: [button("Send a test message…", send, "end")],
    columns: [
      { title: "Queue", kind: "name", value: (queue) => queue.name, cell: nameCell },
      numberColumn("Waiting", (queue) => queue.depth),
      numberColumn("Unacked", (queue) => queue.unacknowledged, count, "minor"),
      numberColumn("Consumers", (queue) => queue.consumers),
      numberColumn("In/s", (queue) => queue.rate_in, rate, "minor"),
      numberColumn("Out/s", (queue) => queue.rate_out, rate, "minor"),
    ],
  });

  function show(queues) {
    latest = queues;
    table.show(queues);
    showInDrawer?.(queues);
  }

  return { element: h("div", outcome.element, table.element), show, fail: table.fail };
}
