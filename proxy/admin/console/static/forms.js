// Notices, forms and dialogs.

import { button, h, setAttribute, setText } from "./dom.js";

/** A line that is there only while it has something to say. `tone` is ok, warn or bad. */
export function notice(tone, text = "") {
  const element = h(`p.notice.${tone}`, { role: tone === "ok" ? "status" : "alert" }, text);
  return { element, say: (words) => setText(element, words ?? "") };
}

export function field(label, control, hint) {
  return h("div.field", h("label", h("span", label), control), hint && h("small", hint));
}

export function checkbox(label) {
  const input = h("input", { type: "checkbox" });
  return { input, element: h("label.check", input, label) };
}

export const submit = (label, kind = "primary") => h(`button.${kind}`, { type: "submit" }, label);

export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

/** Runs `act` once at a time. If that throws, the form shows why and keeps what was typed. */
export function form(act, fields, buttons) {
  const error = notice("bad");
  const element = h("form", { onsubmit }, fields, error.element, h("div.buttons", buttons));

  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    setAttribute(element, "aria-busy", "true");
    error.say();
    try {
      await act();
    } catch (failure) {
      error.say(failure.message);
    } finally {
      setAttribute(element, "aria-busy", null);
    }
  }

  return element;
}

export function openDialog(kind, title, ...content) {
  const dialog = h(`dialog.${kind}`, { "aria-label": title }, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Asks before `act`. With no field to fill in, the focus starts on Cancel. */
export function ask({ title, text, fields = [], verb, danger, act }) {
  const cancel = button("Cancel", () => body.ariaBusy || dialog.close());
  const body = form(
    async () => {
      await act();
      dialog.close();
    },
    fields,
    [cancel, submit(verb, danger ? "danger" : "primary")],
  );
  const dialog = openDialog("prompt", title, h("h2", title), text && h("p", text), body);
  // The outcome of a request under way must have somewhere to be shown.
  dialog.addEventListener("cancel", (event) => body.ariaBusy && event.preventDefault());
}
