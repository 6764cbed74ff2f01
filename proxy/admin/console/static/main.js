// Signing in, and the page around a tenant. The address's fragment is #TENANT/TAB.

import { poller, request, session, token } from "./api.js";
import { record } from "./chart.js";
import { button, h, setText } from "./dom.js";
import { flowPicture } from "./flow.js";
import { count } from "./format.js";
import { field, form, notice, submit } from "./forms.js";
import { tenantView } from "./tenant.js";

const SILENCE_MS = 10_000;

const brand = () => h("h1", h("img", { src: "console/icon.svg", alt: "" }), "mqproxy");

function showSignIn(reason) {
  const input = h("input.code", { type: "password", required: true, autocomplete: "off" });
  async function signIn() {
    const bearer = input.value.trim();
    await request("GET", ["status"], { bearer });
    token.keep(bearer);
    showConsole();
  }
  const hint = "MQPROXY_ADMIN_TOKEN, or the file admin-token in the proxy’s data directory.";
  const fields = [notice("warn", reason).element, field("Admin token", input, hint)];
  document.body.replaceChildren(
    h("main.sign-in.card", brand(), form(signIn, fields, [submit("Sign in")])),
  );
  input.focus();
}

function showConsole() {
  let tenants, brokers, view;
  const histories = new Map();
  const listening = new AbortController();
  const flow = flowPicture();
  const error = notice("bad");
  const [about, pulse] = [h("span.quiet"), h("span.state")];
  const stage = h("div");
  const main = h("main", error.element, h("p.placeholder", "Loading…"));

  function render() {
    if (!tenants) return;
    const [id, tab] = location.hash.slice(1).split("/");
    const tenant =
      tenants.find((each) => encodeURIComponent(each.id) === id) ??
      tenants.find((each) => each.id === view?.id) ??
      tenants[0];
    if (!flow.element.isConnected) main.replaceChildren(error.element, flow.element, stage);
    flow.show(tenants, brokers, tenant?.id);
    if (!view || view.id !== tenant?.id) {
      view?.stop();
      view = tenant && tenantView(tenant.id, histories.get(tenant.id), polling.start);
      stage.replaceChildren(view?.element ?? h("p.placeholder", "There are no tenants yet."));
    }
    view?.show(tenant, brokers, tab);
    document.title = tenant ? `${tenant.id} · mqproxy` : "mqproxy";
  }

  function setLive(failure) {
    error.say(failure && `${failure.message} What you see may be out of date. Trying again…`);
    setText(pulse, failure ? "Out of touch" : "Live");
    pulse.dataset.tone = failure ? "bad" : "ok";
    main.classList.toggle("stale", Boolean(failure));
  }

  function show([status, allBrokers]) {
    [tenants, brokers] = [status.projects, allBrokers];
    for (const { id, rates } of tenants) {
      if (!histories.has(id)) histories.set(id, { rates: [], depths: [] });
      record(histories.get(id).rates, [rates.published ?? null, rates.delivered ?? null]);
    }
    const proxies = status.proxies.length;
    setText(about, `${status.version} · ${count(proxies)} ${proxies === 1 ? "proxy" : "proxies"}`);
    setLive();
    render();
  }

  function signOut(reason) {
    listening.abort();
    polling.stop();
    view?.stop();
    token.forget();
    document.title = "mqproxy";
    showSignIn(reason);
  }

  const read = (name) => request("GET", [name], { timeoutMs: SILENCE_MS });
  const load = () => Promise.all([read("status"), read("brokers")]);
  const polling = poller(load, show, setLive);
  const { signal } = listening;
  addEventListener("hashchange", render, { signal });
  session.addEventListener("refused", () => signOut("The token no longer works."), { signal });
  const bar = h(
    "div",
    brand(),
    about,
    pulse,
    button("Sign out", () => signOut(), "link"),
  );
  document.body.replaceChildren(h("header.bar", bar), main);
  polling.start();
}

if (token.get()) showConsole();
else showSignIn();
