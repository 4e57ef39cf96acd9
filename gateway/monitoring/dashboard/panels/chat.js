// A small chat, over the same route that any OpenAI client uses.

import { explain, stream } from "../api.js";
import { byId, el, show } from "../dom.js";
import { count, duration, plural, speed } from "../format.js";
import { markdown } from "../markdown.js";
import { attachImage, hasImages, takeImages } from "./attachments.js";

const FOLLOW_WITHIN_PX = 40;
const NOTED_QUEUE_MS = 100;
const CUT = "Cut off, by the end of the context or the limit on a reply's length.";

const [turns, box, button] = ["turns", "message", "send"].map(byId);
let replying = null; // the AbortController of the reply under way
let waiting = null; // its id and its note, until its first token

/** The page is the only record of the conversation, so what is shown is what is sent. */
const conversation = () =>
  [...turns.querySelectorAll(".user, .assistant")].map((turn) => ({
    role: turn.className,
    content: contentOf(turn),
    reasoning_content: turn.querySelector("details > p")?.textContent,
  }));

function contentOf(turn) {
  const text = turn.dataset.content;
  const images = [...turn.querySelectorAll("img")];
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}

async function send(text, images) {
  const [thoughts, answer, note] = [el("p"), el("div.answer"), el("p.muted", "Waiting…")];
  const reasoning = el("details", el("summary", "Reasoning"), thoughts);
  reasoning.hidden = reasoning.open = true;
  const asked = el("div.user", ...images, el("p", text));
  const reply = el("div.assistant", reasoning, answer, note);
  asked.dataset.content = text;
  reply.dataset.content = "";
  turns.append(asked);
  const body = { messages: conversation(), stream: true, stream_options: { include_usage: true } };
  body.model = byId("chat-model").value || undefined;
  turns.append(reply);
  turns.scrollTop = turns.scrollHeight;

  const { signal } = setReplying(new AbortController());
  const isEmpty = () => !thoughts.hasChildNodes() && !reply.dataset.content;
  // Once a frame, since the whole reply is parsed each time.
  let frame = null;
  const drawAnswer = () =>
    following(() => show(answer, ...markdown(reply.dataset.content).childNodes));
  try {
    const events = stream("v1/chat/completions", body, signal);
    for await (const { id, choices, usage, timings } of events) {
      const { delta = {}, finish_reason } = choices[0] ?? {};
      reply.dataset.content += delta.content ?? "";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(drawAnswer);
      following(() => {
        if (delta.reasoning_content) thoughts.append(delta.reasoning_content);
        if (!isEmpty()) note.textContent = usage ? summary(usage, timings) : "";
        if (finish_reason === "length") note.before(el("p.warn", CUT));
        reasoning.hidden = !thoughts.hasChildNodes();
      });
      waiting = isEmpty() && { id, note };
    }
    if (isEmpty()) note.textContent = "The reply is empty.";
  } catch (error) {
    following(() => (note.textContent = signal.aborted ? "Stopped." : explain(error)));
    note.classList.toggle("error", !signal.aborted);
    // A message that got no reply leaves the conversation, unless Clear has taken it already.
    if (isEmpty() && asked.isConnected) {
      asked.remove();
      reply.replaceWith(note);
      note.append(" Your message is back in the box.");
      box.value = [text, box.value].filter(Boolean).join("\n");
      images.forEach(attachImage);
    }
  }
  waiting = null;
  setReplying(null);
}

/** Says what a reply with no token yet is waiting for. */
export function showWait({ queue }) {
  if (!waiting) return;
  const ahead = queue.findIndex(({ request_id }) => waiting.id === `chatcmpl-${request_id}`);
  const queued = ahead ? `Queued behind ${plural(ahead, "other request")}…` : "Queued, and next…";
  show(waiting.note, ahead < 0 ? "Prefilling…" : queued);
}

function setReplying(controller) {
  button.textContent = controller ? "Stop" : "Send";
  turns.ariaBusy = String(Boolean(controller));
  return (replying = controller);
}

/** Makes a change, and keeps the end in view unless the reader has scrolled away from it. */
function following(change) {
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_WITHIN_PX;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

function summary(usage, { queued_ms, prompt_ms, decode_ms }) {
  const { cached_tokens } = usage.prompt_tokens_details;
  const reused = cached_tokens ? ` (${count(cached_tokens)} reused)` : "";
  const queued = queued_ms > NOTED_QUEUE_MS ? `Queued for ${duration(queued_ms)}; ` : "";
  const prompt = `${plural(usage.prompt_tokens, "token")}${reused}`;
  const prefill = `${prompt} in ${duration(prompt_ms - queued_ms)}`;
  const tps = speed((1000 * (usage.completion_tokens - 1)) / decode_ms);
  return `${queued}${prefill}, then ${count(usage.completion_tokens)} at ${tps} tok/s`;
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = box.value.trim();
  if (replying) replying.abort();
  else if (text || hasImages()) {
    box.value = "";
    send(text, takeImages());
  }
});
// The first click of a double one has turned Send into Stop, or Stop into Send.
button.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
box.addEventListener("keydown", (event) => {
  if (event.key === "Escape") replying?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) box.form.requestSubmit();
});
byId("widen").addEventListener("click", ({ target }) => {
  target.ariaPressed = String(document.querySelector("main").classList.toggle("wide-chat"));
});
byId("clear").addEventListener("click", () => {
  replying?.abort();
  turns.replaceChildren();
});
