// The models that this server can load, of which one runs at a time.

import { byId, el, show, table } from "../dom.js";
import { plural } from "../format.js";

const TONES = { loaded: "good", loading: "warn", sleeping: "info", unloaded: "muted" };

export const isInUse = (model) => model.status !== "unloaded";

export function showModels(models) {
  const row = ({ id, status, waiting, error }) => [
    [el("b", id), error && el("div.error", error)],
    el(`span.badge.${TONES[status]}`, status),
    waiting ? plural(waiting, "request") : "–",
  ];
  show(byId("model-table"), table(["Model", "State", "Waiting"], models.map(row)));
  byId("models").hidden = byId("chat-model").hidden = models.length < 2;

  const choice = byId("chat-model");
  const chosen = choice.value || models.find(isInUse)?.id;
  show(
    choice,
    models.map(({ id }) => new Option(id, id)),
  );
  if (chosen) choice.value = chosen;
}
