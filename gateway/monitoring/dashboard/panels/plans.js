// The ranking in force, the planner's answer to a split that someone wonders about, and moves.

import { explain, post } from "../api.js";
import { attributed, byId, el, show, styled, table } from "../dom.js";
import { change, count, layers, plural, speed } from "../format.js";

const HEADINGS = [
  "Plan",
  "Layers on each device",
  "Chunk",
  "Prefill tok/s",
  "Decode tok/s",
  "Prefill limited by",
  "Move",
];
const COLOURS = 4;

let running = null;

const placement = ({ devices, split, chunk }) => ({ devices, split, chunk });

export function showPlans(ranking) {
  [running] = ranking.plans;
  const slots = `${plural(ranking.slots, "slot")} of ${count(ranking.context)} tokens`;
  const prompts = `${count(ranking.prompt_tokens)}-token prompts`;
  show(byId("goal"), `Predicted for ${slots} and ${prompts}; ranked by ${ranking.objective}`);
  const alone = "nothing else that the flags allow is clearly faster at prefill or decode.";
  show(
    byId("ranking"),
    planTable(ranking.plans, running),
    notes("No alternative", ranking.plans.length > 1 ? [] : [alone]),
    remarks(ranking),
    notes("Estimate", ranking.estimates),
  );
  show(byId("prediction"));
}

/** `plans` in the planner's order, each compared with `current`, which is one of them. */
function planTable(plans, current) {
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
    plan !== current && el("span.muted", ` ${change(plan[key], current[key])}`),
  ];
  const row = (plan, index) => [
    plan === current ? el("span.badge.good", "Running") : index + 1,
    el("div.split", plan.stages.map(part)),
    count(plan.chunk),
    compared(plan, "prompt_tps"),
    compared(plan, "decode_tps"),
    plan.bottleneck,
    plan !== current && attributed(el("button", "Apply"), { value: JSON.stringify(placement(plan)) }),
  ];
  return table(HEADINGS, plans.map(row));
}

const notes = (kind, lines) => lines.map((line) => el("p.note", el("b", `${kind}: `), line));
const remarks = ({ warnings, left_out = [], advice }) => [
  notes("Warning", warnings),
  notes("Left out", left_out),
  notes("Tip", advice),
];

/** The gateway's own flags decide all that is not asked for here, such as which devices serve. */
async function predict(layer_split) {
  const asked = layer_split === "auto" ? {} : { devices: running.devices, top: 1 };
  // The running plan is priced again, so that both sides have had the same timings.
  const [now, ranking] = await Promise.all([
    post("v1/plan", { ...placement(running), top: 1 }),
    post("v1/plan", { ...asked, layer_split }),
  ]);
  const isRunning = (plan) =>
    JSON.stringify(placement(plan)) === JSON.stringify(placement(running));
  const plans = ranking.plans.some(isRunning) ? ranking.plans : [...ranking.plans, now.plans[0]];
  return [planTable(plans, plans.find(isRunning)), remarks(ranking)];
}

byId("what-if").addEventListener("submit", async (event) => {
  event.preventDefault();
  show(byId("prediction"), el("p.note", "Planning…"));
  const answer = predict(byId("split").value.trim().toLowerCase() || "auto");
  show(byId("prediction"), await answer.catch((error) => el("p.note.error", explain(error))));
});

// `show` may reuse a button for another plan, so the plan is in its value and not in a listener.
byId("plans").addEventListener("click", async ({ target }) => {
  if (!target.matches("td button")) return;
  show(byId("prediction"), el("p.note", "Moving. Open streams pause, and then carry on…"));
  const failure = await post("v1/plan/apply", JSON.parse(target.value)).then(() => null, explain);
  show(byId("prediction"), failure && el("p.note.error", failure));
});
