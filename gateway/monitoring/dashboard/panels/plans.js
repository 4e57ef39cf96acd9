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
const PREDICTED = "The table has the prediction. Nothing changes until you apply a plan.";
const NO_ALTERNATIVE = "No alternative: nothing else that the flags allow is clearly faster.";

let running = null;

const placement = ({ devices, split, chunk }) => ({ devices, split, chunk });

export function showPlans(ranking) {
  [running] = ranking.plans;
  showRanking(ranking, running, "when the plan was made");
  show(byId("prediction"));
}

/** There is one table, so that the running plan never has two sets of figures. */
function showRanking(ranking, current, when) {
  const slots = `${plural(ranking.slots, "slot")} of ${count(ranking.context)} tokens`;
  const prompts = `${count(ranking.prompt_tokens)}-token prompts`;
  const goal = `Predicted ${when}, for ${slots} and ${prompts}; ranked by ${ranking.objective}`;
  show(byId("goal"), goal);
  show(
    byId("ranking"),
    planTable([...new Set([...ranking.plans, current])], current),
    notes("Warning", ranking.warnings),
    notes("Left out", ranking.left_out),
    notes("Tip", ranking.advice),
    notes("Estimate", ranking.estimates),
  );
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

/** The gateway's own flags decide all that is not asked for here, such as which devices serve. */
async function predict(layer_split) {
  const isAuto = layer_split === "auto";
  if (!isAuto && !fitsRunningPlan(layer_split)) return el("span.error", splitHint());
  const asked = isAuto ? {} : { devices: running.devices, top: 1 };
  // The running plan is priced again, so that both sides have had the same timings.
  const [now, ranking] = await Promise.all([
    post("v1/plan", { ...placement(running), top: 1 }),
    post("v1/plan", { ...asked, layer_split }),
  ]);
  const isRunning = (plan) =>
    JSON.stringify(placement(plan)) === JSON.stringify(placement(running));
  showRanking(ranking, ranking.plans.find(isRunning) ?? now.plans[0], "by the timings so far");
  return isAuto && ranking.plans.every(isRunning) ? NO_ALTERNATIVE : PREDICTED;
}

const fitsRunningPlan = (text) =>
  /^\d+( *, *\d+)*$/.test(text) && text.split(",").length === running.split.length;

function splitHint() {
  if (!running.split.length) return "One stage has no split. Leave the box empty to try more.";
  const stages = running.stages.map(layers).join(" and ");
  const example = `the running plan, with layers ${stages}, is ${running.split.join(",")}`;
  return `Write the first layer of each stage after the first: ${example}.`;
}

async function showPrediction(layer_split) {
  show(byId("prediction"), "Planning…");
  show(byId("prediction"), await predict(layer_split).catch(failure));
}

/** The outcome has a line of its own, which a change of pipeline leaves alone. */
async function apply(plan) {
  const outcome = byId("outcome");
  show(outcome, "Moving. Open streams pause, and then carry on…");
  outcome.focus(); // the button is about to go
  const moved = ({ plans: [{ stages }] }) => {
    const places = stages.map((stage) => `${stage.device} ${layers(stage)}`);
    return el("span.good", `Moved to ${places.join(", ")}.`);
  };
  const ended = await post("v1/plan/apply", plan).then(moved, failure);
  show(outcome, `${new Date().toLocaleTimeString()}: `, ended);
}

const failure = (error) => el("span.error", explain(error));

byId("what-if").addEventListener("submit", (event) => {
  event.preventDefault();
  showPrediction(byId("split").value.trim().toLowerCase() || "auto");
});
byId("compare").addEventListener("click", async () => {
  byId("plans").scrollIntoView();
  await showPrediction("auto");
  byId("ranking").querySelector("button")?.focus();
});
// `show` may reuse a button for another plan, so the plan is in its value and not in a listener.
byId("ranking").addEventListener("click", ({ target }) => {
  if (target.matches("button")) apply(JSON.parse(target.value));
});
