// Looking at a queue's messages, and sending, replaying and purging them.

import { button, h, setText } from "./dom.js";
import { count, plural, rate } from "./format.js";
import { ask, facts, field, notice, openDialog } from "./forms.js";

const PEEKED = 20;
const BODY_BYTES = 16 * 1024;
const FIGURES = [
  ["Waiting", (queue) => count(queue?.depth)],
  ["Unacked", (queue) => count(queue?.unacknowledged)],
  ["Consumers", (queue) => count(queue?.consumers)],
  ["In/s", (queue) => rate(queue?.rate_in)],
  ["Out/s", (queue) => rate(queue?.rate_out)],
];

function parseHeaders(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const [, name, value] = line.match(/^([^:]+):(.*)$/s) ?? [];
      if (!name?.trim()) throw new Error(`The header “${line}” is not of the form name: value.`);
      return [name.trim(), value.trim()];
    }),
  );
}

/** `done` is given a sentence on what happened. */
export function askToSend(api, to, done) {
  const destination = h("input.code", { value: to, required: true, spellcheck: "false" });
  const headers = h("textarea.code", { rows: 2, spellcheck: "false" });
  const body = h("textarea.code", { rows: 6, spellcheck: "false" });
  ask({
    title: "Send a test message",
    text: `The consumers of ${api.id} will get it like any other.`,
    fields: [
      field("Destination", destination, "/queue/NAME, /topic/NAME or /exchange/NAME/KEY"),
      field("Headers", headers, "One on each line, as name: value"),
      field("Body", body),
    ],
    verb: "Send",
    async act() {
      const message = {
        destination: destination.value,
        headers: parseHeaders(headers.value),
        body: body.value,
      };
      const { routed } = await api.post(["messages"], { body: message });
      done(`Sent to ${message.destination}${routed ? "." : ", but nobody was there to get it."}`);
    },
  });
}

function askToReplay(api, queue, done) {
  const to = h("input.code", { spellcheck: "false" });
  const most = h("input", { type: "number", min: 1, placeholder: "All" });
  ask({
    title: "Replay messages",
    text: `They leave ${queue}, oldest first.`,
    fields: [
      field("To queue", to, "If empty, each dead letter goes back to the queue where it died."),
      field("How many", most),
    ],
    verb: "Replay",
    async act() {
      const body = { to: to.value || null, count: most.value ? most.valueAsNumber : null };
      const moved = await api.post(["queues", queue, "replay"], { body });
      done(`Replayed ${plural(moved.count, "message")}.`);
    },
  });
}

function askToPurge(api, queue, done) {
  ask({
    title: "Purge this queue?",
    text: `Every message that waits in ${queue}, of tenant ${api.id}, will be deleted for good.`,
    verb: "Purge",
    danger: true,
    async act() {
      const purged = await api.delete(["queues", queue, "messages"]);
      done(`Purged ${plural(purged.count, "message")}.`);
    },
  });
}

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function messageView(message, index) {
  const properties = [
    ["id", message.id],
    ["destination", message.destination],
    ["reply to", message.reply_to],
    ["expires", message.expires && new Date(message.expires).toLocaleString()],
  ].filter(([, value]) => value);
  const headers = Object.entries(message.headers).map(([name, value]) => [name, shown(value)]);
  const remarks = [
    message.encoding === "base64" && "Not text, so shown in Base64.",
    message.size > BODY_BYTES && `Only the first ${count(BODY_BYTES)} bytes are shown.`,
  ];
  return h(
    "details.message",
    { open: index === 0 },
    h(
      "summary",
      h("code", message.body.slice(0, 120) || "(empty)"),
      h("small", plural(message.size, "byte")),
    ),
    facts([...properties, ...headers]),
    message.body && h("pre", message.body),
    remarks.filter(Boolean).map((remark) => h("p.quiet", remark)),
  );
}

/** Calls `changed` after altering the queue. Returns a function to give fresh lists of queues to. */
export function openQueue(api, { name, spec }, changed) {
  const [outcome, error] = [notice("ok"), notice("bad")];
  const caption = h("h3", "Waiting messages");
  const list = h("div.messages");
  const figures = FIGURES.map(() => h("span"));
  let lastPeek = 0;

  async function peek() {
    const mine = ++lastPeek;
    error.say();
    list.replaceChildren(h("p.placeholder", "Loading…"));
    try {
      const query = { count: PEEKED, body_bytes: BODY_BYTES };
      const messages = await api.get(["queues", name, "messages"], { query });
      if (mine !== lastPeek) return;
      setText(caption, messages.length < PEEKED ? "Waiting messages" : `First ${PEEKED} messages`);
      list.replaceChildren(...messages.map(messageView));
      if (!messages.length) list.append(h("p.placeholder", "No message is waiting."));
    } catch (failure) {
      list.replaceChildren();
      error.say(failure.message);
    }
  }

  function done(sentence) {
    outcome.say(sentence);
    changed();
    peek();
  }

  const settings = Object.entries(spec).filter(([, value]) => value !== null && value !== false);
  const tag = ([key, value]) =>
    key.replaceAll("_", " ") + (value === true ? "" : `: ${shown(value)}`);
  const dialog = openDialog(
    "drawer",
    `Queue ${name}`,
    h(
      "header",
      h("h2", name),
      button("Close", () => dialog.close()),
    ),
    h(
      "p.tags",
      settings.map((setting) => h("span.tag", tag(setting))),
    ),
    facts(FIGURES.map(([title], i) => [title, figures[i]])),
    h(
      "div.buttons",
      button("Send…", () => askToSend(api, `/queue/${name}`, done)),
      button("Replay…", () => askToReplay(api, name, done)),
      button("Purge…", () => askToPurge(api, name, done), "risky"),
    ),
    outcome.element,
    h("header", caption, button("Peek again", peek, "link")),
    error.element,
    list,
  );
  peek();
  return (queues) => {
    const queue = queues.find((each) => each.name === name);
    FIGURES.forEach(([, read], i) => setText(figures[i], read(queue)));
  };
}
