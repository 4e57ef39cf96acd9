// One lane for each stage. A bar is a chunk, as wide as its time on the stage. Stages report how
// that time was spent but not in what order, so the parts divide the bar's height.

import { attributed, byId, cssPercent, el, show, styled } from "../dom.js";
import { count, duration, figure, layers, percent } from "../format.js";
import { latestRun } from "../history.js";
import { deviceLabel } from "./stages.js";

const GROWING_SPANS_S = [0.5, 1, 2, 3, 5, 7.5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600];
const TICKS_S = [
  0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120,
];
const TICK_PX = 90;
const FITTED_CHUNKS = 24;
const FITTED_S = 30;
const FITTED_TAIL_S = 10;
const NEGLIGIBLE_SHARE = 0.01;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const lanes = byId("lanes");
let stages = [];
let plan = null;
let isBusy = false;
let chosen = null; // { lane, id }

export function showTimeline(status, latest, ranking) {
  if (byId("hold").ariaPressed === "true") return;
  [stages, plan] = [latest, ranking.plans[0]];
  isBusy = status.slots.some((slot) => slot.state !== "free");
  draw();
}

function draw() {
  const view = viewOf(Number(byId("span").value));
  const prefills = prefillsOf(stages);
  show(
    lanes,
    stages.map((stage, lane) => [
      el("div.label", deviceLabel(stage), el("span.muted", `layers ${layers(stage)}`)),
      el("div.lane", view && drawLane(stage, lane, view, prefills)),
    ]),
    el("div.axis", view ? drawTicks(view) : "Nothing has run yet. Send a chat to see it here."),
    view?.end_s &&
      el("div.later.muted", `Decode goes on to ${figure(view.end_s - view.zero_s)} s →`),
  );
  const stage = stages[chosen?.lane] ?? stages.at(-1);
  const chunk = stage.chunks.findLast((each) => !chosen || each.step_id === chosen.id);
  byId("detail").ariaLive = chosen ? "polite" : "off";
  show(byId("detail"), chunk && describe(stage, chunk));
}

const bars = (stage) => [...stage.chunks, ...(stage.open_chunk ? [stage.open_chunk] : [])];
const seconds = (item) => item.finished_s - item.started_s;
const ordinal = (chunk) => Math.floor(chunk.position / plan.chunk) + 1;

/** The time on show. It follows the latest work and not the clock, so an idle picture stays. */
function viewOf(fixed_s) {
  // Work may have gone on unseen between two looks. What came before the first is left out.
  const gaps = (stage) =>
    [...stage.unseen_chunks, ...stage.unseen_decodes].filter((gap) => gap.started_s);
  const run = latestRun(
    stages.flatMap((each) => [bars(each), each.decode_spans, gaps(each)].flat()),
  );
  if (!run) return null;
  const zero_s = run.started_s;
  if (fixed_s) return { from_s: run.finished_s - fixed_s, span_s: fixed_s, zero_s };
  const { fitted_s, until_s } = fit(run);
  // While work goes on the scale changes in steps, so that bars stand still in between.
  const span_s = isBusy ? GROWING_SPANS_S.find((each) => each >= fitted_s) : fitted_s;
  const from_s = Math.max(zero_s, until_s - span_s);
  const goesOn = run.finished_s > from_s + span_s + TICKS_S[0];
  return { from_s, span_s, zero_s, end_s: goesOn && run.finished_s };
}

/** The run's latest chunks, and only so much of the decoding after them as leaves them room. */
function fit(run) {
  const chunks = stages.flatMap(bars).filter((chunk) => chunk.started_s >= run.started_s);
  const anchor_s = chunks.length
    ? Math.max(...chunks.map((each) => each.finished_s))
    : run.finished_s;
  const most_s = Math.max(FITTED_S, ...chunks.map((each) => FITTED_CHUNKS * seconds(each)));
  const before_s = Math.min(anchor_s - run.started_s, most_s, GROWING_SPANS_S.at(-1) / 2);
  const after_s = Math.min(run.finished_s - anchor_s, Math.max(before_s, FITTED_TAIL_S));
  return { fitted_s: Math.max(before_s + after_s, TICKS_S[0]), until_s: anchor_s + after_s };
}

function drawTicks({ from_s, span_s, zero_s }) {
  const least_s = (span_s * TICK_PX) / lanes.clientWidth;
  const step_s = TICKS_S.find((each) => each >= least_s) ?? TICKS_S.at(-1);
  const ticks = [];
  for (let n = Math.ceil((from_s - zero_s) / step_s); ; n++) {
    const share = (zero_s + n * step_s - from_s) / span_s;
    if (share > 0.95) return ticks;
    ticks.push(styled(el("span", `${figure(n * step_s)} s`), { left: cssPercent(share) }));
  }
}

/** The ids of the requests that took several chunks, and of the steps that overtook another. */
function prefillsOf(stages) {
  const [long, overtaking] = [new Set(), new Set()];
  for (const stage of stages) {
    let busy_until_s = -Infinity;
    for (const chunk of bars(stage).sort((a, b) => a.step_id - b.step_id)) {
      if (chunk.position) long.add(chunk.request_id);
      if (chunk.finished_s < busy_until_s) overtaking.add(chunk.step_id);
      busy_until_s = Math.max(busy_until_s, chunk.finished_s);
    }
  }
  return { long, overtaking };
}

function drawLane(stage, lane, { from_s, span_s }, { long, overtaking }) {
  const draws = (items, drawOne) =>
    items
      .filter((item) => item.finished_s > from_s && item.started_s < from_s + span_s)
      .map((item) => {
        const start_s = Math.max(item.started_s, from_s);
        const left = cssPercent((start_s - from_s) / span_s);
        const width = cssPercent((item.finished_s - start_s) / span_s);
        return styled(drawOne(item), { left, width });
      });
  const drawChunk = (chunk) => {
    const isOpen = chunk === stage.open_chunk;
    const part = ([kind, , ms]) => styled(el(`i.${kind}`), { flexGrow: ms / seconds(chunk) });
    const number = long.has(chunk.request_id) && el("span", ordinal(chunk));
    const bar = el("div.chunk", !isOpen && parts(chunk).map(part), number);
    bar.classList.toggle("open", isOpen);
    bar.classList.toggle("overtaking", overtaking.has(chunk.step_id));
    bar.classList.toggle("chosen", chunk.step_id === chosen?.id);
    return attributed(bar, { "data-lane": lane, "data-id": chunk.step_id });
  };
  return [
    el("div.prefills", draws(stage.unseen_chunks, drawGap), draws(bars(stage), drawChunk)),
    el("div.decodes", draws(stage.unseen_decodes, drawGap), draws(stage.decode_spans, drawDecode)),
  ];
}

const drawGap = () => el("div.unseen");

const drawDecode = (span) =>
  styled(el("i.decode"), {
    height: cssPercent(Math.min(1, span.compute_ms / 1000 / seconds(span))),
  });

/** Each way that the chunk's time went: a class, a name and milliseconds. */
const parts = (chunk) =>
  [
    ["compute", "compute", chunk.compute_ms - chunk.link_wait_ms - chunk.cpu_experts_ms],
    ["link", "link wait", chunk.link_wait_ms],
    ["host", "CPU experts", chunk.cpu_experts_ms],
    ["paused", "paused", chunk.paused_ms],
  ].filter(([, , ms]) => ms > NEGLIGIBLE_SHARE * chunk.compute_ms);

function describe(stage, chunk) {
  const tokens = `${count(chunk.position + 1)}–${count(chunk.position + chunk.tokens)}`;
  const facts = [
    ...parts(chunk).map(([, name, ms]) => `${name} ${duration(ms)}`),
    chunk.idle_ms > 0 && `idle before it ${duration(chunk.idle_ms)}`,
    chunk.expert_lookups && `${percent(chunk.expert_hits / chunk.expert_lookups)} cache hits`,
    chunk.link_bytes && `${figure(chunk.link_bytes / 1e6)} MB over the link`,
  ];
  return [
    el("b", `Chunk ${ordinal(chunk)} on ${stage.device}`),
    ` holds tokens ${tokens} of request ${chunk.request_id}`,
    el("span.muted", facts.filter(Boolean).join(" · ")),
  ];
}

function choose(choice) {
  if (choice?.id === chosen?.id && choice?.lane === chosen?.lane) return;
  chosen = choice;
  draw();
}

function point({ target }) {
  const bar = target.closest(".chunk:not(.open)");
  choose(bar && { lane: Number(bar.dataset.lane), id: Number(bar.dataset.id) });
}

function move([down, right]) {
  const clamp = (index, items) => Math.max(0, Math.min(index, items.length - 1));
  const lane = clamp((chosen?.lane ?? 0) + down, stages);
  const drawn = lanes.querySelectorAll(`.chunk[data-lane="${lane}"]:not(.open)`);
  const at = [...drawn].findIndex((bar) => Number(bar.dataset.id) === chosen?.id);
  if (drawn.length) point({ target: drawn[clamp(at < 0 ? Infinity : at + right, drawn)] });
}

lanes.addEventListener("pointermove", point);
lanes.addEventListener("pointerdown", point);
lanes.addEventListener("mouseleave", () => choose(null));
lanes.addEventListener("blur", () => choose(null));
lanes.addEventListener("keydown", (event) => {
  if (!(event.key in MOVES)) return;
  event.preventDefault();
  move(MOVES[event.key]);
});
byId("span").addEventListener("change", draw);
byId("hold").addEventListener("click", ({ target }) => {
  target.ariaPressed = String(target.ariaPressed !== "true");
});
