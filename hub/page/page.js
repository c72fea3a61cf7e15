// Draws the hub's jobs.json. Whatever workers have named goes into text nodes, never into markup.

const POLL_MS = 2000;
const TIMEOUT_MS = 5000;
const RATE_SECONDS = 4;
const OPEN_AT_FIRST = 3; // Further jobs start folded, and cost nothing to draw.
const DROPS = {
  left: "left",
  failed: "failed with an error",
  disconnected: "was dropped: its connection closed",
  silent: "was dropped: it fell silent",
  cut_off: "was dropped: it could not reach a shard",
  late: "was dropped: it was late",
};

let hub = null; // The last answer.
let axis = "time";
let pointer = null; // The key of the job under the pointer, and how far along a chart that is.
const isOpen = new Map(); // By key.

// Elements

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const foreign = (text) => html("bdi", {}, text); // Its direction must not affect its neighbours.
const byId = (id) => document.getElementById(id);

// Makes the children of `shown` like those of `wanted` in place, which keeps the reader's
// selection, focus and scrolling.
function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) return shown.append(child);
    if (old.isEqualNode(child)) return;
    if (old.nodeName !== child.nodeName || !child.attributes) return old.replaceWith(child);
    for (const name of old.getAttributeNames()) {
      if (!child.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of child.attributes) old.setAttribute(name, value);
    patch(old, child);
  });
}

// Numbers and times

const count = (value) => value.toLocaleString("en-US");
const percent = (value) => `${number(100 * value)}%`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

function number(value, digits = 3) {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function bytes(value) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${number(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const dateFormat = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric" });
const day = (time) => dateFormat.format(1000 * time);
const clock = (time) => new Date(1000 * time).toTimeString().slice(0, 8);
const moment = (time) => (day(time) === day(hub.now) ? "" : `${day(time)}, `) + clock(time);

// Axes. A scale's `at` gives a value's place, from 0 to 100.

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

const linear = (low, high) => (value) => (100 * (value - low)) / (high - low);

function valueScale(values, { fromZero, whole }) {
  let [low, high] = [fromZero ? 0 : Math.min(...values), Math.max(...values)];
  if (low > 0 && high > 30 * low) {
    [low, high] = [Math.log10(low), Math.log10(high)];
    const powers = multiples(Math.ceil((high - low) / 5), low - 1, high);
    const factors = high - low < 3 ? [1, 3] : [1];
    const at = (value) => linear(low, high)(Math.log10(value));
    const ticks = powers.flatMap((power) => factors.map((factor) => factor * 10 ** power));
    return { at, ticks: ticks.filter((tick) => at(tick) >= 0 && at(tick) <= 100), isLog: true };
  }
  if (high - low <= 1e-3 * Math.abs(high)) {
    const margin = Math.abs(high) / 100 || 1;
    [low, high] = [fromZero ? 0 : low - margin, high + margin];
  }
  const step = Math.max(whole ? 1 : 0, roundStep((high - low) / (fromZero ? 3 : 6)));
  [low, high] = [step * Math.floor(low / step), step * Math.ceil(high / step)];
  return { at: linear(low, high), ticks: multiples(step, low, high) };
}

// Its `ticks` gives at most about that many places, each with its label.
function axisScale(points) {
  const values = points.map((point) => point[axis]);
  const low = Math.min(...values);
  const high = Math.max(...values, low + 1);
  const at = linear(low, high);
  const ofSteps = (most) =>
    multiples(Math.max(1, roundStep((high - low) / most)), low, high)
      .map((step) => [at(step), count(step)]);
  const ofTimes = (most) => {
    const least = (high - low) / most;
    const step =
      [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200]
        .find((seconds) => seconds >= least) ?? 86400 * Math.ceil(least / 86400);
    const zone = 60 * new Date(1000 * high).getTimezoneOffset();
    return multiples(step, low - zone, high - zone).map((local) => {
      const time = local + zone;
      return [at(time), local % 86400 ? clock(time).slice(0, step < 60 ? 8 : 5) : day(time)];
    });
  };
  return { at, ticks: axis === "time" ? ofTimes : ofSteps };
}

// Charts

// The job's history, with each point's `rate` of steps, and its `stretch`, which goes up by one
// wherever the job or the hub was down.
function pointsOf({ history, events }) {
  const gaps = history.slice(1).map((point, index) => point.time - history[index].time);
  const usual = [...gaps].sort((a, b) => a - b)[gaps.length >> 1];
  const stops = events.filter((event) => event.kind === "stopped");
  let [stretch, start] = [0, 0];
  return history.map((point, index) => {
    const last = history[index - 1] ?? point;
    const hasStopped = stops.some(({ time }) => last.time <= time && time < point.time - usual / 2);
    if (hasStopped || point.step < last.step || point.time - last.time > 5 * usual) {
      [stretch, start] = [stretch + 1, index];
    }
    // Steps are counted a round at a time, so the rate over a short interval would be noisy.
    const from = history[Math.max(start, index - Math.ceil(RATE_SECONDS / (usual || 1)))];
    const seconds = point.time - from.time;
    const rate = seconds > 0 ? (point.step - from.step) / seconds : undefined;
    return { ...point, stretch, rate };
  });
}

// A worker that leaves in good order is no fault.
const styleOf = ({ kind, cause }) => (kind === "dropped" && cause === "left" ? "faint" : kind);

function upright(x, kind) {
  return svg("line", { class: kind, x1: `${x}%`, x2: `${x}%`, y1: 0, y2: "100%" });
}

// Shades the times without workers, and marks the events.
function backdrop(points, events, x) {
  const pauses = points.map((point, index) => {
    const last = points[index - 1] ?? point;
    if (axis !== "time" || last.stretch === point.stretch || last.time > point.time) return null;
    const [left, width] = [x.at(last.time), x.at(point.time) - x.at(last.time)];
    return svg("rect", { class: "pause", x: `${left}%`, width: `${width}%`, height: "100%" });
  });
  const marks = events
    .filter((event) => x.at(event[axis]) > 0 && x.at(event[axis]) < 100)
    .map((event) => upright(x.at(event[axis]), `event ${styleOf(event)}`));
  return [pauses, marks];
}

// `valueOf` gives a point's number, null if that was not finite, or undefined if it has none.
// `now` is of the same kind, and is shown unless the pointer is on one of the job's charts.
function chart(view, title, now, valueOf, options) {
  const { x, points, pointed } = view;
  const { format, label = format, whole = false, events = [], labels = 3.5 } = options;
  const series = points
    .map((point) => ({ ...point, x: x.at(point[axis]), value: valueOf(point) }))
    .filter(({ value }) => value !== undefined);
  const finite = series.filter(({ value }) => value !== null);
  const y = finite.length > 0 && valueScale(finite.map(({ value }) => value), options);
  const top = (value) => (100 - y.at(value)).toFixed(2);

  const distance = (point) => Math.abs(point.x - pointed);
  const [picked] = pointed === null ? [] : [...series].sort((a, b) => distance(a) - distance(b));
  const shown = picked ? picked.value : now;
  const note = picked ? `at step ${count(picked.step)}` : options.note;
  const caption = html("figcaption", {},
    foreign(title),
    html("span", { class: shown === null ? "value bad" : "value" },
      shown === null ? "not finite" : shown === undefined ? "–" : format(shown)),
    html("span", { class: "faint" }, note ?? (y.isLog && "on a log scale")));

  // Each piece begins with a line of no length, so that a lone point shows as a dot.
  const path = series.map((point, index) => {
    if (point.value === null) return "";
    const [last, left] = [series[index - 1], point.x.toFixed(2)];
    const goesOn = last && last.value !== null && last.stretch === point.stretch;
    if (!goesOn) return `M${left} ${top(point.value)}h0`;
    return whole ? `H${left}V${top(point.value)}` : `L${left} ${top(point.value)}`;
  });
  const dot = ({ x, value }, r) => value === null
    ? svg("circle", { class: "broken", cx: `${x}%`, cy: 0, r })
    : svg("circle", { cx: `${x}%`, cy: `${top(value)}%`, r });
  const plot = series.length > 0 && svg("svg", { role: "img", "aria-label": `${title} by ${axis}` },
    (y.ticks ?? []).map((tick) => [
      svg("line", { class: "grid", x2: "100%", y1: `${top(tick)}%`, y2: `${top(tick)}%` }),
      svg("text", { x: -6, y: `${top(tick)}%`, dy: "0.35em", "text-anchor": "end" }, label(tick)),
    ]),
    x.ticks(labels).filter(([left]) => left < 95).map(([left, text]) =>
      svg("text", { x: `${left}%`, y: "100%", dy: "1.5em", "text-anchor": "middle" }, text)),
    backdrop(points, events, x),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("path", { d: path.join("") })),
    series.filter(({ value }) => value === null || series.length < 20).map((one) => dot(one, 2.5)),
    picked && [upright(picked.x, "faint"), dot(picked, 4)]);
  return html("figure", {}, caption, plot && html("div", { class: "plot" }, plot));
}

function loggedCharts(job, view) {
  const own = (logged, name) => (Object.hasOwn(logged, name) ? logged[name] : undefined);
  const all = new Set([job, ...job.history].flatMap(({ logged }) => Object.keys(logged)));
  const names = [...all].sort((a, b) => (b === "loss") - (a === "loss") || a.localeCompare(b));
  if (names.length === 0) {
    return html("p", { class: "faint" },
      "Nothing has been logged. A replica shows its loss here with ",
      html("code", {}, "replica.log(loss=loss)"), ".");
  }
  return names.map((name) =>
    chart(view, name, own(job.logged, name), (point) => own(point.logged, name), {
      format: (value) => number(value, 4),
      events: job.events,
      labels: names.length < 3 && innerWidth > 900 ? 6 : 4,
    }));
}

function vitalCharts(job, view) {
  const live = job.state === "running" ? view.points.at(-1) : undefined;
  const plain = { fromZero: true, format: number };
  return [
    chart(view, "Steps a second", live?.rate, (point) => point.rate, plain),
    chart(view, "Workers", job.workers, (point) => point.workers, { ...plain, whole: true }),
    chart(view, "Density", job.density || undefined, (point) => point.density,
      { ...plain, format: percent }),
    chart(view, "Traffic", live?.bytes_per_second, (point) => point.bytes_per_second,
      { ...plain, format: (value) => `${bytes(value)}/s`, label: bytes }),
  ];
}

// Words and tables

function awaited(job) {
  const ranks = (what, list = []) => list.length > 0 && `ranks that ${what}: ${list.join(", ")}`;
  return [
    job.elastic?.waiting_for,
    ranks("have not joined", job.not_joined),
    ranks("are late", job.late),
    ranks("are disconnected", job.disconnected),
  ].filter(Boolean).join("; ");
}

const describeDrop = (cause) => DROPS[cause] ?? ["was dropped: ", foreign(cause)];

function describeState(job, points) {
  const end = job.events.findLast((event) => event.kind === job.state);
  const when = end ? ` (${moment(end.time)})` : "";
  if (job.state === "finished") return `The job finished at step ${count(job.step)}${when}.`;
  if (job.state === "stopped") {
    return [
      `The job stopped at step ${count(job.step)}${when}. It has no workers, and has not finished.`,
      end?.cause && [" A worker ", describeDrop(end.cause), "."],
    ];
  }
  // Even a healthy job is mostly waiting for some rank, so this names one only in a standstill.
  if (job.state === "running" && points.length > 0 && points.at(-1).rate !== 0) return null;
  const what = awaited(job) || (job.state === "waiting" && "workers");
  return what && ["The job is waiting for ", foreign(what), "."];
}

function describeKept({ kept, name, run, state }) {
  if (!kept) return null;
  const held = `${kept.finished ? "the final model of " : ""}step ${count(kept.step)}`;
  // A name that a shell might act on is left out of a command that is there to be pasted.
  const word = (text, placeholder) => (/^\w[\w.-]*$/.test(text) ? text : placeholder);
  const job = word(name, "JOB") + (run && ` --run ${word(run, "RUN")}`);
  const pull = `thresher pull ${job} --out model.safetensors`;
  return [
    kept.error && html("p", { class: "kept bad" },
      "The keeper cannot store this job: ", foreign(kept.error)),
    kept.size_bytes > 0 && html("p", { class: "kept faint" },
      `The keeper holds ${held}, in ${bytes(kept.size_bytes)}. `,
      state === "stopped" && "A worker that starts now resumes from it. ",
      "Fetch the model with ", html("code", {}, pull)),
  ];
}

const cell = (...children) => html("td", {}, children);

function table(titles, rows) {
  const head = html("tr", {}, titles.map((title) => html("th", {}, title)));
  const body = rows.map((cells) => html("tr", {}, cells));
  return rows.length > 0 && html("div", { class: "scroll" },
    html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

function members(job) {
  const rows = job.ranks.map((rank, index) => [
    cell(job.elastic ? (job.elastic.members[index] ?? "–") : index),
    html("td", { class: "text" }, foreign(rank.host)),
    cell(
      svg("svg", { class: "share" },
        svg("rect", { width: `${100 * rank.share}%`, height: "100%" })),
      `${Math.round(100 * rank.share)}%`),
    cell(rank.steps_per_second === null ? "–" : number(rank.steps_per_second)),
    cell(rank.megabits === null ? "–" : `${number(rank.megabits)} Mbit/s`),
  ]);
  const notes = [
    job.workers === 0 && "There are none now.",
    job.workers > rows.length && `Workers without figures: ${job.workers - rows.length}.`,
    job.elastic?.joining > 0 && `Workers that are joining: ${job.elastic.joining}.`,
    job.followers > 0 && `Followers: ${job.followers}.`,
  ];
  return html("section", { class: "members" },
    html("h3", {}, "Members"),
    table([job.elastic ? "Member" : "Rank", "Host", "Share of the work", "Steps/s", "Link"], rows),
    html("p", { class: "faint" }, notes.filter(Boolean).join(" ")));
}

function describeEvent({ kind, member, cause }, job) {
  const who = `${job.elastic ? "Member" : "Rank"} ${member} `;
  if (kind === "joined") return [who, "joined"];
  return kind === "dropped" ? [who, describeDrop(cause)] : `The job ${kind}`;
}

function events(job) {
  const rows = [...job.events].reverse().map((event) => [
    cell(moment(event.time)),
    cell(count(event.step)),
    html("td", { class: `text ${styleOf(event)}` }, describeEvent(event, job)),
  ]);
  const drops = Object.entries(job.elastic?.drops ?? {});
  const causes = drops.map(([cause, times]) => `${cause} ${times}`).join(", ");
  return html("section", { class: "events" },
    html("h3", {}, "Events"),
    table(["Time", "Step", "What happened"], rows),
    html("p", { class: "faint" },
      job.elastic?.joins > 0
        ? `Joins: ${job.elastic.joins}. Drops: ${sum(drops.map(([, times]) => times))}` +
          (causes ? ` (${causes}).` : ".")
        : rows.length === 0 && "There have been none."));
}

// The page

function jobBody(job, key) {
  const points = pointsOf(job);
  const view = { points, x: axisScale(points), pointed: pointer?.key === key ? pointer.x : null };
  return [
    html("p", { class: "story" }, describeState(job, points)),
    describeKept(job),
    html("div", { class: "row logged" }, loggedCharts(job, view)),
    html("div", { class: "row vitals" }, vitalCharts(job, view)),
    html("div", { class: "row lists" }, members(job), events(job)),
  ];
}

function jobCard(job, key) {
  const { loss } = job.logged;
  return html("details", { class: "job", "data-key": key, open: isOpen.get(key) && "" },
    html("summary", {},
      html("h2", {}, foreign(job.name)),
      job.run && html("span", { class: "run faint" }, "run ", foreign(job.run)),
      html("span", { class: `state ${job.state}` }, job.state),
      job.kept?.error && html("span", { class: "state bad" }, "not being kept"),
      html("span", { class: "brief" },
        `step ${count(job.step)}`,
        loss !== undefined && `, loss ${loss === null ? "not finite" : number(loss, 4)}`)),
    isOpen.get(key) && jobBody(job, key));
}

function draw() {
  if (!hub) return;
  const isLive = (job) => job.state === "running" || job.state === "waiting";
  const ended = (job) => (isLive(job) ? hub.now + 1 : (job.events.at(-1)?.time ?? 0));
  const jobs = [...hub.jobs].sort((a, b) => ended(b) - ended(a) || a.name.localeCompare(b.name));
  const cards = jobs.map((job, index) => {
    const key = JSON.stringify([job.name, job.run]);
    if (!isOpen.has(key)) isOpen.set(key, index < OPEN_AT_FIRST);
    return jobCard(job, key);
  });
  patch(byId("jobs"), html("main", {}, cards));
  byId("empty").hidden = jobs.length > 0;
  byId("release").textContent = hub.release;
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch("jobs.json", { cache: "no-store", signal });
    if (!response.ok) throw new Error(response.statusText);
    hub = await response.json();
    byId("silence").hidden = true;
  } catch {
    const shown = hub ? ` This is what it said at ${moment(hub.now)}.` : "";
    const text = `The hub does not answer.${shown} The page keeps trying.`;
    patch(byId("silence"), html("p", {}, text));
    byId("silence").hidden = false;
  }
  setTimeout(poll, POLL_MS);
  draw();
}

function point(event) {
  const plot = event.type === "pointerleave" ? null : event.target.closest(".plot");
  if (!plot && !pointer) return;
  const box = plot?.getBoundingClientRect();
  pointer = plot && {
    key: plot.closest(".job").dataset.key,
    x: linear(box.left, box.right)(event.clientX),
  };
  draw();
}

byId("jobs").addEventListener("pointermove", point);
byId("jobs").addEventListener("pointerleave", point);
byId("jobs").addEventListener("click", (event) => {
  const key = event.target.closest("summary")?.parentNode.dataset.key;
  if (key === undefined) return;
  event.preventDefault();
  isOpen.set(key, !isOpen.get(key));
  draw();
});
byId("axis").addEventListener("change", (event) => {
  axis = event.target.value;
  draw();
});
poll();
