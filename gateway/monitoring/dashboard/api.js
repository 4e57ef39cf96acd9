// The gateway's routes. The browser adds the key that the page was opened with.

const PATIENCE_MS = 3000;

// Relative, for a proxy's prefix, and without any user:password@, which fetch refuses.
const base = location.origin + location.pathname;

/** The gateway answered, and said no. */
export class Refusal extends Error {}

/** It wants another key, and the browser's sign-in box was closed without one. */
export class KeyRefusal extends Refusal {}

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const post = body && { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(new URL(path, base), { signal, cache: "no-store", ...post });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefusal("The gateway needs its current API key.");
  const message = (await response.json().catch(() => null))?.error?.message;
  throw message ? new Refusal(message) : new Error(`HTTP ${response.status}`);
}

/**
 * Waits for as long as the gateway is alive, and calls `onSlow` meanwhile. A plain timeout would
 * close the browser's sign-in box, which holds the request up, under the user's hands.
 */
export async function get(path, onSlow) {
  const controller = new AbortController();
  let isPending = true;
  const check = () =>
    fetch(new URL("live", base), {
      signal: AbortSignal.timeout(PATIENCE_MS),
      credentials: "omit",
    }).then(
      () => isPending && onSlow(),
      (error) => controller.abort(error),
    );
  const timer = setInterval(check, PATIENCE_MS);
  try {
    return await (await request(path, null, controller.signal)).json();
  } finally {
    isPending = false;
    clearInterval(timer);
  }
}

export const post = async (path, body) => (await request(path, body)).json();

/** The payloads of a stream of server-sent events, up to its [DONE]. */
export async function* stream(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const payload = JSON.parse(line.slice("data: ".length));
      if (payload.error) throw new Refusal(payload.error.message);
      yield payload;
    }
  }
  throw new Error("the stream was cut short");
}

export const explain = (error) =>
  error instanceof Refusal ? error.message : `The gateway does not answer (${error.message}).`;
