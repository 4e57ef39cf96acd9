// A small chat, over the same route that any OpenAI client uses.

import { explain, stream } from "../api.js";
import { byId, el } from "../dom.js";
import { count, duration, plural, speed } from "../format.js";

const FOLLOW_WITHIN_PX = 40;

const [turns, box, button] = ["turns", "message", "send"].map(byId);
let messages = [];
let replying = null; // the AbortController of the reply under way

async function send(text) {
  const conversation = messages; // Clear starts another, even in mid-reply
  const asked = { role: "user", content: text };
  const [thoughts, answer, note] = [el("p"), el("p.answer"), el("p.muted", "Prefilling…")];
  const reasoning = el("details", el("summary", "Reasoning"), thoughts);
  reasoning.hidden = reasoning.open = true;
  turns.append(el("div.user", el("p", text)), el("div.assistant", reasoning, answer, note));
  turns.scrollTop = turns.scrollHeight;

  const body = {
    messages: [...conversation, asked],
    stream: true,
    stream_options: { include_usage: true },
  };
  const { signal } = setReplying(new AbortController());
  try {
    for await (const { choices, usage, timings } of stream("v1/chat/completions", body, signal)) {
      const { content, reasoning_content } = choices[0]?.delta ?? {};
      following(() => {
        if (reasoning_content) thoughts.append(reasoning_content);
        if (content) answer.append(content);
        if (content || reasoning_content) note.textContent = "";
        if (usage) note.textContent = summary(usage, timings);
        reasoning.hidden = !thoughts.hasChildNodes();
      });
    }
  } catch (error) {
    following(() => (note.textContent = signal.aborted ? "Stopped." : explain(error)));
    note.classList.toggle("error", !signal.aborted);
    if (!signal.aborted) box.value ||= text;
  }
  if (answer.textContent && !note.matches(".error")) {
    conversation.push(asked, { role: "assistant", content: answer.textContent });
  }
  setReplying(null);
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

function summary(usage, { prompt_ms, decode_ms }) {
  const { cached_tokens } = usage.prompt_tokens_details;
  const reused = cached_tokens ? ` (${count(cached_tokens)} reused)` : "";
  const prefill = `${plural(usage.prompt_tokens, "token")}${reused} in ${duration(prompt_ms)}`;
  const tps = speed((1000 * (usage.completion_tokens - 1)) / decode_ms);
  return `${prefill}, then ${count(usage.completion_tokens)} at ${tps} tok/s`;
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = box.value.trim();
  if (replying) replying.abort();
  else if (text) {
    box.value = "";
    send(text);
  }
});
box.addEventListener("keydown", (event) => {
  if (event.key === "Escape") replying?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) box.form.requestSubmit();
});
byId("clear").addEventListener("click", () => {
  replying?.abort();
  messages = [];
  turns.replaceChildren();
});
