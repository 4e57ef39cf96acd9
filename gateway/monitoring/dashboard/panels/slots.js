// What each slot holds, who waits for one, and what is parked.

import { byId, el, meter, show } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { sum } from "../history.js";

export function showSlots(status, stages) {
  const { queue, parked_conversations, parked_tokens, drafted_tokens, accepted_tokens } = status;
  const tokensLeft = sum(queue, (request) => request.unread_tokens);
  const queued = `${plural(queue.length, "request")}, ${plural(tokensLeft, "token")} to prefill`;
  const parked = `${plural(parked_conversations, "conversation")}, ${count(parked_tokens)} tokens`;
  const accepted = `${percent(accepted_tokens / drafted_tokens)} of ${count(drafted_tokens)}`;
  const pool = `${count(status.kv_pool_used_tokens)} of ${count(status.kv_pool_tokens)} tokens`;
  const stored = status.stored_conversations;
  const fact = (name, text) => el("li", el("span.muted", name), el("span", text));
  const slots = status.slots.map((slot) => slotRow(slot, stages.at(-1).chunks));
  const facts = [
    fact("Queue", queue.length ? queued : "Empty"),
    fact("KV pool", pool),
    fact("Parked", parked_conversations ? parked : "Nothing"),
    stored > 0 && fact("On disk", plural(stored, "conversation")),
    drafted_tokens > 0 && fact("Drafts", `${accepted} accepted`),
  ];
  show(byId("slot-list"), el("ul", slots), el("ul", facts));
}

function slotRow({ state, request_id, tokens, prompt_tokens, cached_tokens }, chunks) {
  if (state === "free") {
    const kept = tokens ? `${plural(tokens, "token")} kept for reuse` : "Empty";
    return el("li", el("span.badge", "Free"), el("span.muted", kept));
  }
  // `tokens` runs ahead of a prefill, by the chunks that are still in the pipeline.
  const last = chunks.findLast((chunk) => chunk.request_id === request_id);
  const through = Math.max(cached_tokens, last ? last.position + last.tokens : 0);
  const prefilled = state === "reading" ? Math.min(through, tokens) : prompt_tokens;
  const written = Math.max(0, tokens - prompt_tokens);
  const whole = prompt_tokens + written;
  const progress =
    state === "reading"
      ? `${count(prefilled)} of ${count(prompt_tokens)} prefilled`
      : `${count(prompt_tokens)} in, ${count(written)} out`;
  return el(
    "li",
    state === "reading" ? el("span.badge.info", "Prefilling") : el("span.badge.good", "Decoding"),
    el(
      "span",
      progress,
      cached_tokens > 0 && `, ${count(cached_tokens)} reused`,
      meter(
        ["reused", cached_tokens / whole],
        ["compute", (prefilled - cached_tokens) / whole],
        ["decode", written / whole],
      ),
    ),
  );
}
