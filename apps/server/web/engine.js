// The live view: asks for the server's state, often while it works and never while the tab is hidden.
import { KeyError, fetchState } from "./api.js";
import { byId, element, update } from "./dom.js";

const BUSY_MS = 500;
const IDLE_MS = 3000;
const CHART_SECONDS = 60;
const MIB = 2 ** 20;

// The first three are in the order of the digits in the state's "tiers".
const TIERS = [["disk", "On disk"], ["ram", "In RAM"], ["vram", "In VRAM"], ["fresh", "Just read"]];
const FRESH = 3;

let samples = []; // rates between readings
let latest, earlier; // readings
let timer; // undefined while a request is out

const show = (id, text) => update(byId(id), [new Text(text)]);
const figure = (value) => (value ? value.toFixed(value < 100 ? 1 : 0) : "–");
const size = (bytes) =>
  bytes < 1000 * MIB ? `${Math.round(bytes / MIB)} MiB` : `${(bytes / MIB / 1024).toFixed(1)} GiB`;

function legendRow(className, name, value) {
  return element("li", {}, [element("i", { className }), name, element("span", {}, [value])]);
}

function describeWork({ status, requests, prefill }) {
  if (status !== "ready") return status === "loading" ? "Loading the model" : "Stopping";
  if (!requests.running && !requests.queued) return "Idle";
  const work = prefill.done < prefill.total ? `Reading ${prefill.done} of ${prefill.total}` : "Writing";
  return requests.queued ? `${work}, ${requests.queued} waiting` : work;
}

function takeSample() {
  const seconds = latest.time - earlier?.time;
  const rate = (counter) => Math.max(counter(latest) - counter(earlier), 0) / seconds;
  samples = samples.filter(({ time }) => time < latest.time && time > latest.time - CHART_SECONDS);
  if (!(seconds > 0)) return;
  samples.push({
    time: latest.time,
    tokens: rate((state) => state.tokens.generated),
    bytes: rate((state) => state.disk.bytes),
  });
}

function drawChart(id, field) {
  const { width, height } = byId(id).viewBox.baseVal;
  const top = Math.max(...samples.map((sample) => sample[field]), 1);
  const x = (sample) => width * (1 - (latest.time - sample.time) / CHART_SECONDS);
  const y = (value) => height - 1 - (height - 3) * (value / top);
  const points = samples.map((sample) => `L${x(sample)} ${y(sample[field])}`).join("");
  const start = samples.length ? x(samples[0]) : 0;
  byId(id).firstChild.setAttribute("d", `M0 ${y(0)}H${start}${points}H${width + 9}V${y(0)}`);
}

// Conversations borrow their memory from the expert cache.
function drawPlan(memory) {
  const context = memory.kv + memory.prefix_cache;
  const parts = [
    ["process", "Program", memory.process],
    ["dense", "Dense", memory.dense],
    ["context", "Context", context],
    ["cache", memory.experts ? "Experts" : "Free", Math.max(memory.expert_cache - context, 0)],
  ];
  show("peak", `peak ${size(memory.peak_rss)} of ${size(memory.budget)}`);
  update(byId("plan"), parts.map(([className, name, bytes]) => legendRow(className, name, size(bytes))));
  update(byId("plan-bar"), parts.map(([className, , bytes]) => {
    const part = element("div", { className });
    part.style.flexGrow = bytes;
    return part;
  }));
}

// A row for each layer and a column for each expert, on whole pixels.
function drawMap() {
  const layers = latest?.tiers ?? [];
  byId("experts").hidden = !layers.length;
  if (!layers.length) return;
  const counts = TIERS.map(() => 0);
  const cells = layers.map((row, layer) => [...row].map((digit, expert) => {
    const fresh = digit !== "0" && earlier?.tiers[layer]?.[expert] === "0";
    counts[digit]++;
    counts[FRESH] += fresh;
    return fresh ? FRESH : digit;
  }));
  const experts = layers[0].length;
  const rows = TIERS.map(([className, name], tier) => legendRow(className, name, counts[tier]));
  rows[TIERS.findIndex(([className]) => className === "vram")].hidden = latest.device === "cpu";
  update(byId("tiers"), rows);
  show("shape", `${layers.length} layers of ${experts}`);

  const canvas = byId("map");
  canvas.setAttribute("aria-label", `${counts[0]} of ${layers.length * experts} experts are on disk`);
  canvas.width = Math.max(Math.round(canvas.clientWidth * devicePixelRatio), experts);
  const across = canvas.width / experts;
  const down = Math.round(Math.min(Math.max(across, 4 * devicePixelRatio), 7 * devicePixelRatio));
  const gap = (side) => (side > 3 * devicePixelRatio ? Math.ceil(devicePixelRatio) : 0);
  canvas.height = down * layers.length;
  const colours = [...byId("tiers").querySelectorAll("i")].map((i) => getComputedStyle(i).backgroundColor);
  const pen = canvas.getContext("2d");
  cells.forEach((row, layer) => row.forEach((tier, expert) => {
    const left = Math.round(expert * across);
    const right = Math.round((expert + 1) * across) - gap(across);
    pen.fillStyle = colours[tier];
    pen.fillRect(left, layer * down, right - left, down - gap(down));
  }));
}

function draw(state) {
  const { expert_hits: hits, expert_misses: misses, bytes } = state.disk;
  show("model", state.model);
  byId("attach").hidden = !state.sees && !state.hears;
  byId("record").hidden = !state.hears || !navigator.mediaDevices; // only from localhost or over HTTPS
  show("status", describeWork(state));
  show("decode", figure(state.speed.decode_tok_s));
  show("prefill", figure(state.speed.prefill_tok_s));
  show("disk-total", `${size(bytes)} in all`);
  show("disk-rate", Math.round((samples.at(-1)?.bytes ?? 0) / MIB));
  show("hits", hits + misses ? `${Math.floor((100 * hits) / (hits + misses))}%` : "–");
  const threads = state.threads === 1 ? "1 thread" : `${state.threads} threads`;
  show("machine", `${state.device} · ${state.isa} · ${threads} · ${state.context} tokens of context`);
  drawChart("speed-chart", "tokens");
  drawChart("disk-chart", "bytes");
  drawPlan(state.memory);
  drawMap();
}

async function poll() {
  timer = undefined;
  let busy = false;
  try {
    [earlier, latest] = [latest, await fetchState()];
    busy = describeWork(latest) !== "Idle";
    takeSample();
    draw(latest);
  } catch (error) {
    show("status", error instanceof KeyError ? "Needs the API key" : "No connection");
    if (error instanceof KeyError) document.dispatchEvent(new Event("keyrefused"));
  }
  document.body.classList.toggle("working", busy);
  timer = document.hidden ? 0 : setTimeout(poll, busy ? BUSY_MS : IDLE_MS);
}

// Asks again soon, for something has changed.
export function wakeEngine() {
  if (timer === undefined) return;
  clearTimeout(timer);
  timer = setTimeout(poll, BUSY_MS / 2);
}

export function watchEngine() {
  document.addEventListener("visibilitychange", wakeEngine);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawMap);
  new ResizeObserver(drawMap).observe(byId("engine"), { box: "border-box" });
  poll();
}
