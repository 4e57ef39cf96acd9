// Polls the gateway's status, and hands it to the parts of the page.

import { explain, get } from "./api.js";
import "./panels/chat.js";
import { byId, show } from "./dom.js";
import { showFigures } from "./panels/figures.js";
import { plural } from "./format.js";
import { extend } from "./history.js";
import { showPlans } from "./panels/plans.js";
import { showSlots } from "./panels/slots.js";
import { showStages } from "./panels/stages.js";
import { showTimeline } from "./panels/timeline.js";

const POLL_MS = 500;
const SAME_START_S = 3;

let pipeline = null; // its ranking, the history of its stages, its clock, and when that began

async function poll() {
  const status = await get("v1/status");
  if (!byId("model").textContent) showModel((await get("v1/models")).data[0].id);
  if (!status.ready) {
    pipeline = null;
    const waiting = status.queue.length
      ? ` Waiting: ${plural(status.queue.length, "request")}.`
      : "";
    return showState("Not ready", "warn", status.reason + waiting);
  }
  // A clock that has started again belongs to a new pipeline, which may have another plan.
  const began_s = Date.now() / 1000 - status.now_s;
  if (!pipeline || status.now_s < pipeline.now_s || began_s > pipeline.began_s + SAME_START_S) {
    const ranking = await get("v1/plan");
    pipeline = { ranking, stages: [] };
    showModel(ranking.model);
    showPlans(ranking);
  }
  const [ranking, stages] = [pipeline.ranking, extend(pipeline.stages, status)];
  pipeline = { ranking, stages, now_s: status.now_s, began_s };
  document.querySelector("main").hidden = false;
  showState("Serving", "good", "", status.advice);
  showFigures(status, stages, ranking);
  showTimeline(status, stages, ranking);
  showStages(stages, ranking);
  showSlots(status, stages);
}

function showModel(name) {
  show(byId("model"), name);
  document.title = `${name} · Evener`;
}

/** In trouble, what was last seen stays on the page, dimmed. */
function showState(name, tone, trouble, advice = "") {
  show(byId("state"), name);
  byId("state").className = `badge ${tone}`;
  show(byId("trouble"), trouble);
  byId("trouble").className = `notice ${tone}`;
  show(byId("advice"), advice);
  document.body.classList.toggle("stale", tone !== "good");
}

for (;;) {
  if (!document.hidden) {
    await poll().catch((error) =>
      showState("No contact", "bad", `${explain(error)} Trying again.`),
    );
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
