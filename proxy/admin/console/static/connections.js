import { poller } from "./api.js";
import { button, h } from "./dom.js";
import { count, duration } from "./format.js";
import { ask, notice } from "./forms.js";
import { liveTable, numberColumn, textColumn } from "./table.js";

export function connectionsPanel(api) {
  const outcome = notice("ok");

  function askToClose({ id, user, peer }) {
    outcome.say();
    ask({
      title: "Close this connection?",
      text: `What ${user} at ${peer} has not acknowledged goes back. The client may connect again.`,
      verb: "Close connection",
      danger: true,
      async act() {
        await api.delete(["connections", id]);
        outcome.say(`Closed the connection from ${peer}.`);
        polling.start();
      },
    });
  }

  function closeCell(td, connection) {
    const close = button("Close…", () => askToClose(connection), "link");
    close.ariaLabel = `Close the connection from ${connection.peer}`;
    td.append(close);
  }

  const table = liveTable({
    noun: "connections",
    keyOf: (connection) => connection.id,
    empty: "No client is connected.",
    columns: [
      textColumn("Address", (c) => c.peer),
      textColumn("User", (c) => c.user),
      textColumn("Client ID", (c) => c.client_id ?? "", "minor"),
      textColumn("Protocol", (c) => c.protocol, "minor"),
      numberColumn("Subscriptions", (c) => c.subscriptions, count, "minor"),
      numberColumn("Age", (c) => c.age, duration, "minor"),
      { title: h("span.unseen", "Action"), kind: "number action", cell: closeCell },
    ],
  });

  function show(connections) {
    const now = Date.now();
    table.show(connections.map((c) => ({ ...c, age: (now - c.connected_at) / 1000 })));
  }

  const polling = poller(() => api.get(["connections"]), show, table.fail);
  return { ...polling, element: h("div", outcome.element, table.element) };
}
