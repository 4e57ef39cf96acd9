// A status holds only each stage's latest work. These functions keep more, and measure it.
// Times are seconds since the pipeline started.

// Chunks, and decode spans, of each stage: so many in a status, and so many here.
const REPORTED = 32;
const KEPT = 600;
const BREAK_S = 2; // with no work for this long, what follows is other work
const DECODE_WINDOW_S = 5;

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** The stages of `status`, with what `earlier` ones held. Every chunk gains its `started_s`. */
export function extend(earlier, status) {
  return status.stages.map((stage, index) => {
    const { seen_s = 0, ...old } = earlier[index] ?? {};
    const started = stage.chunks.map((chunk) => ({
      ...chunk,
      started_s: chunk.finished_s - (chunk.compute_ms + chunk.paused_ms) / 1000,
    }));
    const chunks = merge(old.chunks, started, "step_id");
    const decode_spans = merge(old.decode_spans, stage.decode_spans, "started_s");
    const chunks_seen_s = old.open_chunk?.started_s ?? seen_s;
    return {
      ...stage,
      seen_s: status.now_s,
      chunks,
      open_chunk: stage.open_chunk && { ...stage.open_chunk, finished_s: status.now_s },
      decode_spans,
      unseen_chunks: unseen(old.unseen_chunks, started, chunks, chunks_seen_s),
      unseen_decodes: unseen(old.unseen_decodes, stage.decode_spans, decode_spans, seen_s),
    };
  });
}

const merge = (old = [], latest, key) =>
  [...new Map([...old, ...latest].map((item) => [item[key], item])).values()].slice(-KEPT);

/** The times whose work is unknown: it had left the status between two looks, or is not kept. */
function unseen(gaps = [], latest, kept, seen_s) {
  const dropped = { started_s: 0, finished_s: kept.length === KEPT ? kept[0].started_s : 0 };
  const until_s = latest.length === REPORTED ? latest[0].started_s : seen_s;
  const missed = [...gaps, { started_s: seen_s, finished_s: until_s }];
  return [dropped, ...missed.filter((gap) => gap.finished_s > dropped.finished_s)].filter(
    (gap) => gap.finished_s > gap.started_s,
  );
}

/** When the latest unbroken run of `items` began and ended, or null if there are none. */
export function latestRun(items) {
  let run = null;
  for (const { started_s, finished_s } of items.toSorted((a, b) => a.started_s - b.started_s)) {
    if (!run || started_s - run.finished_s > BREAK_S) run = { started_s, finished_s };
    run.finished_s = Math.max(run.finished_s, finished_s);
  }
  return run;
}

/** The latest prefill, from entering the first stage to leaving the last. Prefers a long one. */
export function prefillSpeed(stages, chunkTokens) {
  const done = stages.at(-1).chunks;
  const last = done.findLast((chunk) => chunk.tokens === chunkTokens) ?? done.at(-1);
  const own = done.filter((chunk) => chunk.request_id === last.request_id);
  // A client may use one request id again and again.
  const follows = (chunk, before) => chunk.position === before?.position + before?.tokens;
  const prefill = own.slice(own.findLastIndex((chunk, index) => !follows(chunk, own[index - 1])));
  const entered = new Map(stages[0].chunks.map((chunk) => [chunk.step_id, chunk.started_s]));
  const seen = prefill.filter((chunk) => entered.has(chunk.step_id));
  if (!seen.length) return null;
  const tokens = sum(seen, (chunk) => chunk.tokens);
  const { finished_s } = seen.at(-1);
  return { tokens, tps: tokens / (finished_s - entered.get(seen[0].step_id)), finished_s };
}

/** Tokens a second out of the last stage, over the latest few seconds of decoding. */
export function decodeSpeed(stages, all = stages.at(-1).decode_spans) {
  const run = latestRun(all);
  if (!run) return null;
  const since_s = Math.max(run.started_s, run.finished_s - DECODE_WINDOW_S);
  const spans = all.filter((span) => span.finished_s >= since_s);
  // The clock starts as the first step ends, so that step's tokens are left out.
  const [first] = spans;
  const tokens = sum(spans, (span) => span.sampled_tokens) - first.sampled_tokens / first.steps;
  const seconds = run.finished_s - first.started_s - first.compute_ms / first.steps / 1000;
  // A reply of one token has no speed, so the figure before it stays.
  if (tokens <= 0 || seconds <= 0) return decodeSpeed(stages, all.slice(0, -spans.length));
  const overlaps = (chunk) =>
    chunk?.finished_s > first.finished_s && chunk.started_s < run.finished_s;
  const chunks = stages.flatMap((stage) => [...stage.chunks, stage.open_chunk]);
  const isBesidePrefill = chunks.some(overlaps);
  return { tps: tokens / seconds, isBesidePrefill, finished_s: run.finished_s };
}
