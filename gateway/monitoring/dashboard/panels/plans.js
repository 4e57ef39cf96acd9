// The ranking in force, and the planner's answer to a split that someone wonders about.

import { explain, post } from "../api.js";
import { byId, el, show, styled, table } from "../dom.js";
import { change, count, layers, plural, speed } from "../format.js";

const HEADINGS = [
  "Plan",
  "Layers on each device",
  "Chunk",
  "Prefill tok/s",
  "Decode tok/s",
  "Prefill limited by",
];
const COLOURS = 4;

let running = null;

export function showPlans(ranking) {
  [running] = ranking.plans;
  const slots = `${plural(ranking.slots, "slot")} of ${count(ranking.context)} tokens`;
  const prompts = `${count(ranking.prompt_tokens)}-token prompts`;
  show(byId("goal"), `Predicted for ${slots} and ${prompts}; ranked by ${ranking.objective}`);
  const alone = "nothing else that the flags allow is clearly faster at prefill or decode.";
  const name = (index) => (index ? index + 1 : el("span.badge.good", "Running"));
  show(
    byId("ranking"),
    planTable(ranking.plans, name),
    notes("No alternative", ranking.plans.length > 1 ? [] : [alone]),
    notes("Warning", ranking.warnings),
    notes("Tip", ranking.advice),
    notes("Estimate", ranking.estimates),
  );
  show(byId("prediction"));
}

function planTable(plans, name) {
  const devices = [...new Set([running, ...plans].flatMap((plan) => plan.devices))];
  const part = (stage) =>
    styled(
      el(
        `span.device${devices.indexOf(stage.device) % COLOURS}`,
        el("b", stage.device),
        ` ${layers(stage)}`,
      ),
      { flexGrow: stage.end_layer - stage.first_layer },
    );
  const compared = (plan, key) => [
    speed(plan[key]),
    plan !== plans[0] && el("span.muted", ` ${change(plan[key], plans[0][key])}`),
  ];
  const row = (plan, index) => [
    name(index),
    el("div.split", plan.stages.map(part)),
    count(plan.chunk),
    compared(plan, "prompt_tps"),
    compared(plan, "decode_tps"),
    plan.bottleneck,
  ];
  return table(HEADINGS, plans.map(row));
}

const notes = (kind, lines) => lines.map((line) => el("p.note", el("b", `${kind}: `), line));

async function predict(split) {
  const { devices, chunk } = running;
  const asked = split === "auto" ? { devices: [], use_all_devices: false } : { devices, top: 1 };
  // The running plan is priced again, so that both sides have had the same timings.
  const [now, other] = await Promise.all([
    post("v1/plan", { devices, chunk, split: running.split, top: 1 }),
    post("v1/plan", { ...asked, layer_split: split }),
  ]);
  const name = (index) => index || el("span.badge.good", "Running");
  return planTable([now.plans[0], ...other.plans], name);
}

byId("what-if").addEventListener("submit", async (event) => {
  event.preventDefault();
  show(byId("prediction"), el("p.note", "Planning…"));
  const answer = predict(byId("split").value.trim().toLowerCase() || "auto");
  show(byId("prediction"), await answer.catch((error) => el("p.note.error", explain(error))));
});
