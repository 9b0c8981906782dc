// Draws state.json, once a second.
import { byId, element, fill } from "./dom.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 4000;
const COLOURS = 5;
const TONES = {
  joined: "good", serving: "good", failback: "good",
  waiting: "warn", loading: "warn", stopped: "warn", stalled: "warn", failover: "warn", takeover: "warn",
  absent: "bad", lost: "bad",
};
let cluster = document.title;

const bytes = (count) => (count >= 1e9 ? `${(count / 1e9).toFixed(2)} GB` : `${Math.round(count / 1e6)} MB`);
const time = (ms) => (ms === null ? "–" : `${ms.toFixed(ms < 1 ? 2 : ms < 100 ? 1 : 0)} ms`);
const badge = (word) => element("span", `badge ${TONES[word] ?? ""}`, word);
const quiet = (text) => element("small", "quiet", text);
const colour = (stage, index) =>
  stage.role === "active" && stage.state === "joined" ? `stage-${index % COLOURS}` : "stage-idle";

function bar(share, classes) {
  const filled = element("i", classes);
  filled.style.width = `${Math.min(100, 100 * share).toFixed(1)}%`;
  return element("span", "bar", filled);
}

function cell(label, ...children) {
  const made = element("td", "", ...children);
  made.dataset.label = label;
  return made;
}

function memory({ used, peak, cap }, classes) {
  if (used === null) return ["–", cap === null ? null : quiet(`cap ${bytes(cap)}`)];
  const most = peak === null ? null : quiet(`peak ${bytes(peak)}`);
  if (cap === null) return [`${bytes(used)}, no cap`, most];
  return [`${bytes(used)} of ${bytes(cap)}`, bar(used / cap, used > 0.95 * cap ? "full" : classes), most];
}

function row(stage, index, stages) {
  const classes = colour(stage, index);
  const slowest = Math.max(...stages.map((one) => one.step_ms ?? 0));
  const role = stage.covers ? `${stage.role} for ${stage.covers}` : stage.role;
  const build = [stage.precision, stage.device, stage.kernel].filter(Boolean).join(" · ");
  return element(
    "tr", "",
    cell("", element("b", "", element("i", `dot ${classes}`), stage.host), quiet(stage.addr)),
    cell("", badge(stage.state), quiet(role)),
    cell("Layers", stage.layers ?? "–", quiet(build)),
    cell("Memory", ...memory(stage.memory, classes)),
    cell("Hop in", time(stage.hop_ms)),
    cell("Step", time(stage.step_ms), stage.step_ms ? bar(stage.step_ms / slowest, classes) : null),
  );
}

// The row above a pipeline's nodes, where there are several.
function heading(pipeline, pipelines) {
  const { names, model, requests } = pipeline;
  const copies = pipelines.filter((one) => one.names.includes(names[0])).length;
  const about = [
    copies > 1 && `copy ${pipeline.copy} of ${copies}`,
    !names.includes(model.name) && model.name,
    pipeline.task === "embed" && "embeddings",
    `context ${pipeline.context}`,
    `${requests.running} running, ${requests.waiting} waiting`,
  ];
  const phase = badge(pipeline.serving ? "serving" : "waiting");
  const made = cell("", element("b", "", names.join(", "), " ", phase), quiet(about.filter(Boolean).join(" · ")));
  made.colSpan = 6;
  return element("tr", "pipeline", made);
}

function segment(stage, index) {
  const [start, stop] = stage.layers.split(":").map(Number);
  const made = element("span", colour(stage, index), element("b", "", stage.host), ` ${stage.layers}`);
  made.style.flexGrow = stop - start;
  return made;
}

function event({ at, kind, text }) {
  const moment = new Date(at * 1000);
  const today = moment.toDateString() === new Date().toDateString();
  const clock = moment.toLocaleTimeString([], { hourCycle: "h23" });
  const when = today ? clock : `${moment.toLocaleDateString([], { month: "short", day: "numeric" })} ${clock}`;
  return element("li", "", element("time", "quiet", when), badge(kind), element("span", "", text));
}

function announce(phase, tone, troubles) {
  if (byId("phase").textContent !== phase) {
    byId("phase").textContent = phase;
    if (phase === "serving") document.dispatchEvent(new Event("serving-again"));
  }
  document.title = `${cluster} · ${phase}`;
  byId("phase").className = `badge ${tone}`;
  byId("trouble").hidden = !troubles.length;
  fill(byId("trouble"), troubles.map((text) => element("p", "", text)));
}

// Keeps the choice for as long as it is served.
function offer(select, names) {
  const chosen = select.value;
  fill(select, names.map((name) => new Option(name, name)));
  if (names.includes(chosen) && select.value !== chosen) select.value = chosen;
}

function draw(state) {
  const { stages, model, pipelines } = state;
  const several = pipelines.length > 1;
  const namesOf = (some) => [...new Set(some.map((one) => one.names[0]))];
  const [names, writers] = [namesOf(pipelines), namesOf(pipelines.filter((one) => one.task === "generate"))];
  const joined = stages.filter((stage) => stage.state === "joined");
  const figures = {
    "Nodes joined": `${joined.length} of ${stages.length}`,
    Running: state.requests.running,
    Waiting: state.requests.waiting,
    Failovers: state.failovers,
  };
  const troubles = [
    ...[...pipelines.map((one) => one.error), state.refused_plan?.fault]
      .filter(Boolean).map(({ cause, fix }) => `${cause} ${fix}`),
    ...(state.gpu_faults ?? []).map(({ addr, cause, fix }) => `${addr}: ${cause} ${fix}`),
    ...(pipelines.every((one) => one.serving) ? [] : state.refusals.map(({ addr, cause }) => `Refused ${addr}: ${cause}`)),
  ];
  cluster = state.cluster;
  byId("model").textContent = names.join(", ");
  byId("about").textContent = `Cluster ${state.cluster} · ` + (several
    ? `${pipelines.length} pipelines`
    : `${names[0] === model.name ? "" : `${model.name} · `}${model.layers} layers · context ${state.context} · epoch ${state.epoch}`);
  byId("title").textContent = several ? "Pipelines" : "Pipeline";
  byId("choice").hidden = writers.length < 2;
  offer(byId("choice"), writers);
  byId("no-chat").hidden = writers.length > 0;
  byId("ask").hidden = !writers.length;
  announce(state.serving ? "serving" : state.phase, state.serving ? "good" : "warn", troubles);
  fill(byId("figures"), Object.entries(figures).map(([name, value]) =>
    element("div", "card", element("dt", "quiet", name), element("dd", "", String(value)))));
  byId("layers").hidden = several;
  fill(byId("layers"), several ? [] : stages.filter((stage) => stage.role === "active" && stage.layers).map(segment));
  byId("detour").hidden = state.as_planned;
  fill(byId("nodes"), pipelines.flatMap((one) => [...(several ? [heading(one, pipelines)] : []), ...one.stages.map(row)]));
  fill(byId("events"), state.events.map(event).reverse());
}

async function poll() {
  let state = null;
  try {
    const response = await fetch("state.json", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) state = await response.json();
  } catch {
    // shown below
  }
  setTimeout(poll, INTERVAL_MS);
  byId("cluster").classList.toggle("stale", !state);
  if (state) draw(state);
  else announce("unreachable", "bad", ["The controller does not answer. These figures are its last."]);
}

poll();
