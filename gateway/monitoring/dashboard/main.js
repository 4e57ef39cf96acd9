// Polls the gateway's status, and hands it to the parts of the page.

import { KeyRefusal, explain, get } from "./api.js";
import { byId, el, show } from "./dom.js";
import { plural } from "./format.js";
import { extend } from "./history.js";
import { showWait } from "./panels/chat.js";
import { showFigures } from "./panels/figures.js";
import { isInUse, showModels } from "./panels/models.js";
import { showPlans } from "./panels/plans.js";
import { showSlots } from "./panels/slots.js";
import { showStages } from "./panels/stages.js";
import { showTimeline } from "./panels/timeline.js";

const POLL_MS = 500;
const SLOW = "The gateway is slow to answer, or the browser is asking for its key as a password.";

let pipeline = null; // its id, its ranking and the history of its stages

const load = (path) => get(path, () => showState("Waiting", "warn", SLOW));
const isLoaded = (model) => model.status === "loaded";

async function poll() {
  const status = await load("v1/status");
  if (status.models.length) showModel(status.models.find(isInUse)?.id ?? "No model is loaded");
  else if (!byId("model").textContent) showModel((await load("v1/models")).data[0].id);
  showWait(status);
  showModels(status.models);
  // A server that loads a model when it is asked for can chat with none loaded.
  const isUnloaded = !status.ready && status.models.length > 0 && !status.models.some(isLoaded);
  document.body.classList.toggle("unloaded", isUnloaded);
  if (status.ready || isUnloaded) document.querySelector("main").hidden = false;
  if (status.sleeping) return showState("Asleep", "info", status.reason);
  if (isUnloaded && !status.models.some(isInUse)) return showState("Idle", "info", status.reason);
  if (!status.ready) {
    const waiting = status.queue.length
      ? ` Waiting: ${plural(status.queue.length, "request")}.`
      : "";
    return showState("Not ready", "warn", status.reason + waiting);
  }
  if (status.pipeline_id !== pipeline?.id) {
    const ranking = await load("v1/plan");
    pipeline = { id: status.pipeline_id, ranking, stages: [] };
    if (!status.models.length) showModel(ranking.model);
    showPlans(ranking);
  }
  pipeline.stages = extend(pipeline.stages, status);
  const { ranking, stages } = pipeline;
  const missing = status.lost_workers.filter((worker) => !worker.is_back);
  const reasons = missing.map(({ device, reason }) => `${device}: ${reason}`);
  showState("Serving", "good", "", [status.advice, ...reasons].join(" ").trim());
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
  show(byId("advice-text"), advice);
  byId("advice").hidden = !advice;
  document.body.classList.toggle("stale", tone !== "good");
}

/** Each poll would open the sign-in box again, so the next one waits for a click. */
async function askForKey(message) {
  const button = el("button", "Enter the key");
  showState("Key needed", "bad", [message, " ", button]);
  await new Promise((resolve) => button.addEventListener("click", resolve));
  showState("Waiting", "warn", SLOW);
}

for (;;) {
  try {
    if (!document.hidden) await poll();
  } catch (error) {
    if (error instanceof KeyRefusal) await askForKey(error.message);
    else showState("No contact", "bad", `${explain(error)} Trying again.`);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
