// Follows the time series of the latest run. docs/files.md describes a row.
import { OFFLINE, everySecond, showStatus } from "./status.js";

const KEPT_ROWS = 3600;
const SHOWN_TOOLS = 8;
// The last row of a run can cover a moment, too short for a rate.
const SHORTEST_INTERVAL_S = 0.5;
const PALETTE = ["#3572c0", "#e58a2b", "#3a9d6a", "#8a63c2", "#2aa5b3", "#96694d", "#d374a8", "#9a9a32", "#5a78b0"];
const RED = "#d1383f";

let run = null;
let rows = [];

const names = (key) => [...new Set(rows.flatMap((row) => Object.keys(row[key])))];
const calls = (row, key, name) => (Object.hasOwn(row[key], name) ? row[key][name] : null);
const megabytes = (count) => (count == null ? null : count / 1e6);
const perSecond = (count) => (row, before) =>
  before && row.t_s - before.t_s >= SHORTEST_INTERVAL_S ? count(row, before) / (row.t_s - before.t_s) : null;
const p95 = (key) => (name) => [name, (row) => calls(row, key, name)?.p95];

function slowestTools() {
  const worst = new Map();
  for (const [name, { p95: ms }] of rows.flatMap((row) => Object.entries(row.tools))) {
    worst.set(name, Math.max(ms, worst.get(name) ?? 0));
  }
  return [...worst.keys()].sort((a, b) => worst.get(b) - worst.get(a)).slice(0, SHOWN_TOOLS).sort();
}

// Each series is a name, a function of a row and the row before it, and perhaps a colour.
const CHARTS = [
  {
    title: "Sessions", unit: "count",
    series: () => [
      ["users", (row) => row.users], ["open", (row) => row.sessions], ["server's count", (row) => row.server.sessions],
      ["queued", (row) => row.queued], ["calls waiting", (row) => row.in_flight],
    ],
  },
  {
    title: "Episodes ended", unit: "count",
    series: () => ["ok", "aborted", "incomplete", "failed"].map(
      (outcome) => [outcome, (row) => row.episodes[outcome], outcome === "failed" ? RED : undefined],
    ),
  },
  { title: "Latency by operation, p95", unit: "ms", log: true, series: () => names("ops").map(p95("ops")) },
  {
    title: "Longest wait for a reply", unit: "seconds",
    series: () => [["oldest waiting call", (row) => Math.max(0, ...Object.values(row.longest_wait_s))]],
  },
  { title: "Latency of the slowest tools, p95", unit: "ms", log: true, series: () => slowestTools().map(p95("tools")) },
  {
    title: "Calls", unit: "a second",
    series: () => [
      ...names("ops").map((op) => [op, perSecond((row) => row.ops[op]?.count ?? 0)]),
      ["failed", perSecond((row) => Object.values(row.ops).reduce((sum, op) => sum + op.failed, 0)), RED],
    ],
  },
  {
    title: "Server memory", unit: "MB",
    series: () => [["PSS", (row) => megabytes(row.server.pss_bytes)], ["RSS", (row) => megabytes(row.server.rss_bytes)]],
  },
  {
    title: "CPU", unit: "% of one core",
    series: () => [
      ["server", (row) => row.server.cpu_percent],
      ["busiest generator worker", (row) => Math.max(0, ...row.generator.cpu_percent)],
    ],
  },
  {
    title: "Server processes", unit: "count",
    series: () => ["children", "zombies", "threads", "descriptors"].map((name) => [name, (row) => row.server[name]]),
  },
  { title: "Generator lag", unit: "ms", series: () => [["longest", (row) => row.generator.lag_max_ms]] },
];

for (const chart of CHARTS) {
  chart.figure = document.querySelector("template").content.firstElementChild.cloneNode(true);
  chart.figure.querySelector("figcaption").textContent = chart.title;
}

// Plotly reads tags in any text that it is given.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function traces(chart) {
  const x = rows.map((row) => row.t_s);
  return chart.series().flatMap(([name, value, chosen], number) => {
    const y = rows.map((row, i) => value(row, rows[i - 1]) ?? null);
    const color = chosen ?? PALETTE[number % PALETTE.length];
    // A point between two gaps has no line to show it.
    const size = y.map((_, i) => (y[i - 1] == null && y[i + 1] == null ? 5 : 0));
    const marker = { color, size, opacity: 1, line: { width: 0 } };
    const mode = y.some((point, i) => point !== null && size[i]) ? "lines+markers" : "lines";
    return y.some((point) => point !== null) ? [{ name: asText(name), x, y, mode, marker, line: { color, width: 1.8 } }] : [];
  });
}

function logScale(data) {
  const values = data.flatMap((trace) => trace.y).filter((y) => y > 0);
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
  // On a short range, Plotly's usual number of ticks gives labels that cover each other.
  return { type: "log", minorloglabels: "complete", nticks: most / least > 150 ? 0 : 3 };
}

function layout(chart, data) {
  const style = getComputedStyle(document.body);
  const [rule, soft, paper] = ["--rule", "--soft", "--paper"].map((name) => style.getPropertyValue(name));
  const axis = (text) => ({
    title: { text, standoff: 8 }, gridcolor: rule, zerolinecolor: rule, exponentformat: "none", ticklabelstandoff: 4,
  });
  const scale = chart.log ? logScale(data) : { rangemode: "tozero" };
  return {
    xaxis: { ...axis("seconds"), range: [rows[0].t_s, Math.max(rows.at(-1).t_s, 5)], hoverformat: ".0f" },
    yaxis: { ...axis(chart.unit), ...scale, hoverformat: ",.3~r", automargin: true },
    font: { family: style.fontFamily, size: 12, color: soft }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    margin: { l: 56, r: 12, t: 12, b: 42 }, hovermode: "x unified", hoverlabel: { namelength: -1, bgcolor: paper },
    showlegend: true, legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    // Keeps the reader's zoom and hidden lines until the next run.
    uirevision: run,
  };
}

async function draw() {
  const section = document.querySelector("section");
  if (!section.hasChildNodes()) section.append(...CHARTS.map((chart) => chart.figure));
  for (const chart of CHARTS) {
    const data = traces(chart);
    const plot = chart.figure.querySelector(".plot");
    plot.hidden = !data.length;
    chart.figure.querySelector(".note").textContent = data.length ? "" : "Not measured.";
    if (data.length) await Plotly.react(plot, data, layout(chart, data), { responsive: true, displayModeBar: false, showTips: false });
  }
  document.body.dataset.drawn = "";
}

everySecond(async () => {
  const query = new URLSearchParams({ run, after: rows.at(-1)?.t_s ?? -1 });
  const news = await fetch(`rows?${query}`).then((reply) => reply.json()).catch(() => null);
  if (!news) return showStatus(OFFLINE);
  if (!news.run) return showStatus({ tone: "info", badge: "READY", headline: "No run has started yet." });
  rows = [...(news.run === run ? rows : []), ...news.rows].slice(-KEPT_ROWS);
  run = news.run;
  showStatus(news.status);
  if (news.rows.length) await draw();
});
