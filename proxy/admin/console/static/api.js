// The admin API, and its token.

const TOKEN_KEY = "mqproxy.token";
const READ_TIMEOUT_MS = 60_000;
const PAUSE_MS = 2000;
// A question that was slow to answer is asked less often, so that watching never burdens a proxy.
const PAUSE_PER_BUSY_MS = 10;
const LONGEST_PAUSE_MS = 20_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  keep: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** Fires "refused" when the kept token no longer works. */
export const session = new EventTarget();

function encodeSegment(segment) {
  // A browser resolves these even when escaped, and the request would reach another queue.
  if (segment === "." || segment === "..") {
    throw new Error(`A browser cannot address the name “${segment}”.`);
  }
  return encodeURIComponent(segment);
}

/** `path` is the list of segments after /api. Throws an Error that is fit to be shown. */
export async function request(method, path, { body, query, bearer, timeoutMs } = {}) {
  const url = new URL(`../api/${path.map(encodeSegment).join("/")}`, import.meta.url);
  url.search = new URLSearchParams(query);
  const secret = String.fromCharCode(...new TextEncoder().encode(bearer ?? token.get()));
  const response = await fetch(url, {
    method,
    headers: { Authorization: `Bearer ${secret}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: method === "GET" ? AbortSignal.timeout(timeoutMs ?? READ_TIMEOUT_MS) : null,
  }).catch(() => {
    const doubt = method === "GET" ? "" : " It may or may not have done this.";
    throw new Error(`The proxy does not answer.${doubt}`);
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  if (response.status === 401 && !bearer) session.dispatchEvent(new Event("refused"));
  const isProblem = response.headers.get("Content-Type") === "application/problem+json";
  throw new Error(isProblem ? (await response.json()).detail : `HTTP status ${response.status}.`);
}

export function tenantApi(id) {
  const call = (method) => (path, options) => request(method, ["projects", id, ...path], options);
  return { id, get: call("GET"), post: call("POST"), delete: call("DELETE") };
}

/** Calls `show(await load())` again and again between `start` and `stop`, while the page is seen. */
export function poller(load, show, fail) {
  let timer;
  let round = 0;

  function stop() {
    clearTimeout(timer);
    round += 1;
  }

  async function start() {
    stop();
    const [mine, began] = [round, performance.now()];
    if (!document.hidden) {
      await load().then(
        (data) => mine === round && show(data),
        (error) => mine === round && fail(error),
      );
    }
    const rest = Math.min((performance.now() - began) * PAUSE_PER_BUSY_MS, LONGEST_PAUSE_MS);
    if (mine === round) timer = setTimeout(start, Math.max(PAUSE_MS, rest));
  }

  return { start, stop };
}
