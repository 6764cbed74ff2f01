// Line charts of what this page has seen in the last few minutes.

import { h, setText, svg } from "./dom.js";
import { compact, duration } from "./format.js";

const MINUTE = 60_000;
const LONGEST_SPAN = 10 * MINUTE;
const LONGEST_GAP = MINUTE;
const SIZE = 100;

/** Adds `values`, one for each line, to a list of samples, and drops those too old to be drawn. */
export function record(samples, values) {
  const time = Date.now();
  samples.push({ time, values });
  while (samples[0].time < time - LONGEST_SPAN) samples.shift();
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** The stretches of a line, broken wherever nothing is known. */
function stretches(samples, line) {
  const runs = [];
  samples.forEach((sample, index) => {
    if (sample.values[line] === null) return;
    const before = samples[index - 1];
    const joined =
      before && before.values[line] !== null && sample.time - before.time < LONGEST_GAP;
    if (joined) runs.at(-1).push(sample);
    else runs.push([sample]);
  });
  return runs;
}

export function lineChart(title, names, format) {
  let samples = [];
  let span = MINUTE;
  let pointer = null;

  const readings = names.map(() => h("b"));
  const keys = names.map((name, i) => h(`span.key.series-${i}`, name, " ", readings[i]));
  const lines = names.map((_, i) => svg("path", { class: `line series-${i}` }));
  const area = svg("path", { class: "area series-0" });
  const cursor = svg("path", { class: "cursor" });
  const grid = svg("path", {
    class: "grid",
    d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}`,
  });
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${SIZE} ${SIZE}`,
      preserveAspectRatio: "none",
      onpointermove: (event) => read(event.offsetX / plot.clientWidth),
      onpointerleave: () => read(null),
    },
    grid,
    area,
    lines,
    cursor,
  );
  const [top, middle, oldest, newest] = [h("span"), h("span"), h("span"), h("span")];
  const scale = h("div.scale", top, middle, h("span", "0"));
  const drawing = h(
    "div.plot",
    { "aria-hidden": "true" },
    scale,
    plot,
    h("div.times", oldest, newest),
  );

  const x = (sample) => SIZE * (1 - (samples.at(-1).time - sample.time) / span);

  function read(at) {
    pointer = at;
    const sample = (at !== null && samples.find((each) => x(each) >= at * SIZE)) || samples.at(-1);
    const past = sample !== samples.at(-1);
    readings.forEach((reading, i) => setText(reading, format(sample?.values[i])));
    cursor.setAttribute("d", past ? `M${x(sample)} 0V${SIZE}` : "");
    setText(newest, past ? `at ${new Date(sample.time).toLocaleTimeString()}` : "now");
  }

  function show(fresh) {
    samples = fresh;
    const seen = samples.length && samples.at(-1).time - samples[0].time;
    span = Math.max(seen, MINUTE);
    const most = roundUp(Math.max(10, ...samples.flatMap((sample) => sample.values)));
    const trace = (run, i) =>
      run.map((s) => `${x(s)} ${SIZE * (1 - s.values[i] / most)}`).join("L");
    lines.forEach((line, i) => {
      line.setAttribute(
        "d",
        stretches(samples, i)
          .map((run) => `M${trace(run, i)}h0`)
          .join(""),
      );
    });
    const closed = (run) => `M${trace(run, 0)}V${SIZE}H${x(run[0])}Z`;
    area.setAttribute("d", stretches(samples, 0).map(closed).join(""));
    setText(top, compact(most));
    setText(middle, compact(most / 2));
    setText(oldest, `${duration(span / 1000)} ago`);
    read(pointer);
  }

  show([]);
  const caption = h("figcaption", h("h3", title), keys);
  return { element: h("figure.chart.card", { "aria-label": title }, caption, drawing), show };
}
