// Draws the charts that envusers/runs/page.py puts in a page. Their text arrives escaped for Plotly.
"use strict";

const COLORS = {
  blue: "#3572c0", orange: "#e58a2b", green: "#3a9d6a", purple: "#8a63c2", teal: "#2aa5b3", brown: "#96694d",
  pink: "#d374a8", olive: "#9a9a32", navy: "#27406b", red: "#d1383f", grey: "#b9c1cc",
};
const AUTOMATIC = Object.keys(COLORS).filter((name) => name !== "red" && name !== "grey");
const look = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
if (matchMedia("(prefers-color-scheme: dark)").matches) Object.assign(COLORS, { blue: "#5b97e3", navy: "#a9bfea", grey: "#66717f" });
const FEW_POINTS = 30;
const NARROW_PX = 450;
const LEGEND_LINE_PX = 20;
const SPANS_HEIGHT_PX = 200;

const charts = new Map(
  [...document.querySelectorAll("figure")].map((figure) => [figure, JSON.parse(figure.lastElementChild.textContent)]),
);
const isKnown = (value) => value !== null;
const strips = [];
const stripsEnd = [...charts.values()]
  .filter((chart) => chart.shared_x)
  .flatMap((chart) => chart.series.flatMap((series) => series.x))
  .reduce((most, x) => Math.max(most, x), 0);

function trace(chart, series, color, rows) {
  const common = {
    name: series.name, x: series.x, y: series.y, text: series.hover,
    hovertemplate: series.hover ? "%{text}<extra></extra>" : "%{x}: %{y:,.4~r}",
  };
  if (series.style === "bar") return { ...common, type: "bar", marker: { color }, textposition: "none" };
  if (series.style === "markers" && series.x.length === 1) {
    return { ...common, mode: "markers", marker: { color, size: 12, line: { color: look("--card"), width: 2 } }, cliponaxis: false };
  }
  if (series.style === "markers") {
    return { ...common, mode: "markers", marker: { color, size: series.x.length > FEW_POINTS ? 5 : 8, opacity: 0.85 } };
  }
  if (series.style === "spans") {
    const twice = (values) => values?.flatMap((value) => [value, value, null]);
    const width = Math.max(1, Math.min(12, (0.8 * SPANS_HEIGHT_PX) / rows));
    const x = series.x.flatMap((span) => [...span, null]);
    return { ...common, x, y: twice(series.y), text: twice(series.hover), mode: "lines", line: { color, width } };
  }
  // A point between two gaps has no line to show it.
  const alone = series.y.map((y, i) => isKnown(y) && !isKnown(series.y[i - 1] ?? null) && !isKnown(series.y[i + 1] ?? null));
  const dashed = series.style === "dashed";
  const dotted = !dashed && !chart.percentiles && chart.series.every((other) => other.x.length <= FEW_POINTS);
  return {
    ...common,
    mode: dotted || alone.includes(true) ? "lines+markers" : "lines",
    line: { color, width: 1.8, dash: dashed ? "dash" : "solid" },
    marker: { color, size: alone.map((lone) => (dotted || lone ? 5 : 0)), opacity: 1, line: { width: 0 } },
  };
}

function axis(label, log, values) {
  const known = values.filter((value) => typeof value === "number" && (!log || value > 0));
  const [least, most] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0]));
  const common = {
    title: { text: label, standoff: 8, font: { size: 12 } }, gridcolor: look("--rule"), zerolinecolor: look("--rule"), automargin: true,
    ticklabelstandoff: 4, autotickangles: [0, 90], exponentformat: "none", separatethousands: true,
  };
  if (log) {
    // Around a single value, Plotly shows a power of ten on each side.
    const [from, to] = (least === most ? [least / 10, most * 10] : [least, most]).map(Math.log10);
    return { ...common, type: "log", minorloglabels: "complete", ...logTicks(from, to) };
  }
  const counts = known.length > 0 && known.every(Number.isInteger) && most < 6 && least > -6;
  return { ...common, dtick: counts ? 1 : undefined };
}

// `from` and `to` are powers of ten, as Plotly gives the range of a log axis.
function logTicks(from, to) {
  const decades = to - from;
  if (decades > 0.7) return { tickmode: "linear", dtick: decades > 2 ? 1 : "D2" };
  // Plotly spaces these ticks evenly by value, so they crowd together at the high end unless there are few.
  return { tickmode: "auto", dtick: null, nticks: 4 };
}

function percentileTicks(from, to, width) {
  const usual = [1, 2, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].filter((x) => Math.log10(x) >= from && Math.log10(x) <= to);
  const places = usual.length >= 2 ? usual : [0.1, 0.5, 0.9].map((part) => 10 ** (from + part * (to - from))).filter((x) => x >= 1);
  const roomy = [];
  for (const x of places.reverse()) {
    if (!roomy.length || (Math.log10(roomy[0] / x) / (to - from)) * width > (x > 2 ? 56 : 30)) roomy.unshift(x);
  }
  const digits = Math.max(0, Math.ceil(to - Math.log10(to - from)));
  const label = (x) => (x === 1 ? "min" : `p${Number((100 - 100 / x).toFixed(digits))}`);
  return { tickmode: "array", tickvals: roomy, ticktext: roomy.map(label), tickangle: 0 };
}

// Ticks that were chosen for the whole chart can all lie outside a zoomed range, so they are chosen again.
function keepTicksInView(plot, chart) {
  const ticks = (name, values) => {
    const { range, autorange, type } = plot.layout[name];
    const [from, to] = [...range].sort((a, b) => a - b);
    if (name === "xaxis" && chart.percentiles) return percentileTicks(from, to, plot.clientWidth - 70);
    if (name === "xaxis" && chart.x_ticks.length) {
      const inView = chart.x_ticks.map(([x]) => (chart.log_x ? Math.log10(x) : x)).filter((x) => x >= from && x <= to);
      return { tickmode: autorange || inView.length >= 2 ? "array" : "auto" };
    }
    if (type === "log") return logTicks(from, to);
    return values.dtick ? (to - from >= 2 || autorange ? { tickmode: "linear", dtick: 1 } : { tickmode: "auto" }) : {};
  };
  const first = { xaxis: { dtick: plot.layout.xaxis.dtick }, yaxis: { dtick: plot.layout.yaxis.dtick } };
  const update = () => {
    const changes = Object.entries(first).flatMap(([name, values]) =>
      Object.entries(ticks(name, values)).map(([key, value]) => [`${name}.${key}`, value]),
    );
    return changes.length ? Plotly.update(plot, {}, Object.fromEntries(changes)) : null;
  };
  plot.on("plotly_relayout", update);
  return chart.percentiles ? update() : null;
}

function layout(chart, named, lastStrip) {
  const all = (key) => chart.series.flatMap((series) => series[key]).flat();
  const xaxis = axis(chart.x_label, chart.log_x, all("x"));
  // Plotly pads the axis around its points, which would show a time or a count below zero.
  if (!chart.log_x && all("x").every((x) => x >= 0) && !chart.series.some((series) => series.style === "bar")) xaxis.rangemode = "nonnegative";
  const yaxis = { ...axis(chart.y_label, chart.log_y, all("y")), rangemode: "tozero" };
  if (all("x").some((x) => typeof x === "string")) Object.assign(xaxis, { type: "category", showgrid: false, nticks: all("x").every(Number) ? 9 : 21 });
  if (chart.x_ticks.length) {
    Object.assign(xaxis, { tickmode: "array", tickvals: chart.x_ticks.map(([x]) => x), ticktext: chart.x_ticks.map(([, text]) => text) });
  }
  const shape = {
    xaxis, yaxis, font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: look("--soft") },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    margin: { l: 56, r: 12, t: 12, b: 42 }, barmode: chart.stacked ? "relative" : "group", hovermode: "closest",
    bargap: Math.max(0.25, 1 - new Set(all("x")).size / 6),
    hoverlabel: { namelength: -1 }, showlegend: named,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
  };
  if (chart.series.some((series) => series.style === "spans")) {
    Object.assign(yaxis, { autorange: "reversed", rangemode: "normal", showgrid: false, zeroline: false });
  }
  if (chart.shared_x) {
    // Fixed margins keep the strips aligned.
    Object.assign(xaxis, { range: [0, stripsEnd * 1.01], dtick: undefined, automargin: false, title: lastStrip ? xaxis.title : undefined });
    Object.assign(yaxis, { fixedrange: true, automargin: false });
    Object.assign(shape, { margin: { l: 80, r: 12, t: 6, b: lastStrip ? 46 : 26 }, showlegend: true });
  }
  return shape;
}

function zoomTogether(plot) {
  strips.push(plot);
  plot.on("plotly_relayout", () => {
    const range = plot.layout.xaxis.range;
    for (const other of strips) {
      if (String(other.layout.xaxis.range) !== String(range)) Plotly.update(other, {}, { "xaxis.range": [...range] });
    }
  });
}

async function draw(figure) {
  const chart = charts.get(figure);
  const plot = figure.querySelector(".plot");
  if (figure.hidden || plot.hasChildNodes()) return;
  // One series needs its name when it stands for several, of which the others were not measured.
  const named = chart.series.length > 1 || chart.stacked;
  chart.series = chart.series.filter((series) => series.y.some(isKnown));
  if (!chart.series.length) {
    plot.classList.add("empty");
    plot.textContent = "Not measured.";
    return;
  }
  const free = AUTOMATIC.filter((name) => !chart.series.some((series) => series.color === name));
  const palette = free.length ? free : AUTOMATIC;
  const rows = new Set(chart.series.flatMap((series) => series.y)).size;
  let used = 0;
  const traces = chart.series.map((series) => trace(chart, series, COLORS[series.color ?? palette[used++ % palette.length]], rows));
  // On a narrow screen the legend has one name to a line, and would leave no room for the lines.
  if (plot.clientWidth < NARROW_PX) plot.style.height = `${plot.clientHeight + LEGEND_LINE_PX * Math.max(0, traces.length - 3)}px`;
  const lastStrip = !figure.nextElementSibling?.classList.contains("strip");
  await Plotly.newPlot(plot, traces, layout(chart, named, lastStrip), { responsive: true, displayModeBar: false, doubleClick: "reset", showTips: false });
  await keepTicksInView(plot, chart);
  if (chart.shared_x) zoomTogether(plot);
}

function offerChoice(choice) {
  const select = choice.querySelector("select");
  const figures = [...choice.querySelectorAll("figure")];
  const show = () => figures.forEach((figure, i) => (figure.hidden = i !== select.selectedIndex));
  show();
  select.addEventListener("change", () => {
    show();
    draw(figures[select.selectedIndex]);
  });
}

async function drawAll() {
  document.querySelectorAll(".choice").forEach(offerChoice);
  for (const figure of charts.keys()) {
    await draw(figure);
    // The page can be read and scrolled between charts.
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
}

drawAll();
