// Each stage's times, cache and link, as measured and as predicted.

import { byId, el, meter, show, table } from "../dom.js";
import { duration, figure, percent } from "../format.js";

const HEADINGS = ["Device", "Busy", "A chunk", "A decode step", "Cache hits", "Link busy"];

export const isEmulated = (stage) => stage.name.startsWith("emulated");

export const deviceLabel = (stage) =>
  el("span", el("b", stage.device), " ", isEmulated(stage) && el("span.badge.warn", "emulated"));

export function showStages(stages, ranking) {
  const rows = stages.map((stage, index) => row(stage, ranking.plans[0].stages[index]));
  show(byId("stage-table"), table(HEADINGS, rows));
}

function row(stage, planned) {
  const hasLink = planned.link_gbps !== null;
  const time = ({ measured_ms, predicted_ms }) =>
    pair(duration(measured_ms), `plan ${duration(predicted_ms)}`);
  const held = `holds ${percent(planned.cached_experts / planned.experts)}`;
  return [
    pair(el("b", stage.device), stage.name),
    pair(share("compute", stage.busy_share), "last 10 s"),
    time(stage.prompt),
    time(stage.decode),
    hasLink && planned.experts
      ? pair(percent(stage.decode_hit_rate), `plan ${percent(planned.hit_rate)}, ${held}`)
      : pair("–", "no cache"),
    hasLink
      ? pair(share("link", stage.link_busy_share), `at ${figure(planned.link_gbps)} GB/s`)
      : pair("–", "no link"),
  ];
}

const pair = (main, note) => [el("div", main), el("div.muted", note)];
const share = (kind, value) => el("span.share", meter([kind, value]), percent(value));
