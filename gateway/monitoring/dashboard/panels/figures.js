// The headline figures: measured, beside what the plan predicted.

import { byId, el, show } from "../dom.js";
import { ago, count, percent, plural, speed } from "../format.js";
import { decodeSpeed, prefillSpeed, sum } from "../history.js";

const FRESH_S = 3; // an older figure shows its age

export function showFigures(status, stages, ranking) {
  const [plan] = ranking.plans;
  const prefill = prefillSpeed(stages, plan.chunk);
  const decode = decodeSpeed(stages);
  const decoding = status.slots.filter((slot) => slot.state === "decoding").length;
  const busy = status.slots.filter((slot) => slot.state !== "free").length;
  const age = (work) => status.now_s - work?.finished_s;
  show(
    byId("figures"),
    tile(
      prefill ? `Prefill of ${plural(prefill.tokens, "token")}` : "Prefill",
      speed(prefill?.tps),
      "tok/s",
      `${speed(plan.prompt_tps)} predicted for ${count(ranking.prompt_tokens)}`,
      age(prefill),
    ),
    tile(
      decodeTitle(decoding, decode?.isBesidePrefill),
      speed(decode?.tps),
      "tok/s",
      plan.drafted_tps > plan.decode_tps
        ? `${speed(plan.drafted_tps)} predicted alone, ${speed(plan.decode_tps)} without drafts`
        : `${speed(plan.decode_tps)} predicted, alone`,
      age(decode),
    ),
    cacheTile(stages, plan, age(stages.at(-1).decode_spans.at(-1))),
    tile("Slots in use", `${busy}`, `of ${status.slots.length}`, `${status.queue.length} queued`),
  );
}

function decodeTitle(slots, isBesidePrefill) {
  if (isBesidePrefill) return "Decode beside a prefill";
  return slots > 1 ? `Decode, ${slots} slots in all` : "Decode";
}

function cacheTile(stages, plan, age_s) {
  const cards = plan.stages
    .map((planned, index) => ({ ...planned, measured: stages[index].decode_hit_rate }))
    .filter((stage) => stage.link_gbps !== null && stage.experts);
  const layers = (stage) => stage.end_layer - stage.first_layer;
  const mean = (some, key) => sum(some, (stage) => stage[key] * layers(stage)) / sum(some, layers);
  const measured = mean(
    cards.filter((stage) => stage.measured !== null),
    "measured",
  );
  if (!cards.length) return tile("Expert cache hits", "–", "", "No cache is needed");
  const note = `${percent(mean(cards, "hit_rate"))} predicted`;
  return tile("Cache hits in decode", percent(measured), "", note, age_s);
}

const tile = (title, value, unit, note, age_s) =>
  el(
    "div",
    el("dt", title),
    el("dd", el("b", value), " ", unit, " ", age_s > FRESH_S && el("span.muted.age", ago(age_s))),
    el("dd.muted", note),
  );
