"use strict";
// Names come from the model, so they reach the page only through textContent.
const { layers, threshold } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE_SIZE = 100;

layers.forEach((layer, index) => {
  layer.index = index;
  if (layer.broken) layer.error = Infinity;
  layer.searchable = [layer.op_type, layer.dtype, layer.node, ...layer.origin].join("\n").toLowerCase();
});

function figure(value) {
  if (value === null) return "\u2013";
  if (value === 0 || !Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  return size < 0.01 || size >= 1e6 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

const columns = [
  { key: "index", title: "#", numeric: true },
  { key: "node", title: "Node" },
  { key: "op_type", title: "Op" },
  { key: "dtype", title: "Dtype" },
  { key: "shape", title: "Shape", show: (shape) => shape.join("\u00d7") },
  { key: "cosine", title: "Cosine", numeric: true, show: (c) => (c === null ? "NaN" : c.toFixed(6)) },
  { key: "error", title: "Error", numeric: true, show: figure },
  { key: "isolated_error", title: "Added", numeric: true, show: figure },
  { key: "peak", title: "Peak", numeric: true, show: figure },
  { key: "headroom", title: "Headroom", numeric: true, show: figure },
  { key: "overflows", title: "Overflows", numeric: true },
  { key: "underflows", title: "Underflows", numeric: true },
];
const view = { column: columns[0], direction: 1, page: 0 };

function order(a, b) {
  const [x, y] = [a[view.column.key], b[view.column.key]];
  if (x === null || y === null) return (x === null) - (y === null);
  const sign = view.column.numeric ? (x > y) - (x < y) : String(x).localeCompare(String(y));
  return sign * view.direction;
}

function drawTable() {
  const query = byId("search").value.trim().toLowerCase();
  const found = layers.filter((layer) => layer.searchable.includes(query)).sort(order);
  const start = view.page * PAGE_SIZE;
  const shown = found.slice(start, start + PAGE_SIZE);
  const body = byId("layers").tBodies[0];
  body.replaceChildren();
  for (const layer of shown) {
    const row = body.insertRow();
    row.classList.toggle("harmful", layer.harmful);
    row.title = layer.origin.join(", ");
    for (const { key, numeric, show = String } of columns) {
      const cell = row.insertCell();
      cell.textContent = show(layer[key]);
      cell.classList.toggle("number", Boolean(numeric));
    }
  }
  byId("shown").textContent = found.length ? `${start + 1}\u2013${start + shown.length} of ${found.length}` : "No layer matches.";
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = start + PAGE_SIZE >= found.length;
  for (const column of columns) {
    const direction = view.direction > 0 ? "ascending" : "descending";
    column.header.setAttribute("aria-sort", column === view.column ? direction : "none");
  }
}

function show(changes) {
  Object.assign(view, { page: 0 }, changes);
  drawTable();
}

for (const column of columns) {
  column.header = byId("layers").tHead.rows[0].appendChild(document.createElement("th"));
  column.header.classList.toggle("number", Boolean(column.numeric));
  const button = column.header.appendChild(document.createElement("button"));
  button.textContent = column.title;
  // The worst come first: the largest errors, but the smallest cosine and headroom.
  const first = column.numeric && !["index", "cosine", "headroom"].includes(column.key) ? -1 : 1;
  button.onclick = () => show({ column, direction: column === view.column ? -view.direction : first });
}
byId("search").oninput = () => show({});
byId("previous").onclick = () => show({ page: view.page - 1 });
byId("next").onclick = () => show({ page: view.page + 1 });

// A log plot between two powers of ten. Each series is one path, however many layers there are.
function plot(svg, [low, high], limit, series) {
  const [width, height, left, right, top, bottom] = [560, 200, 44, 10, 12, 24];
  const span = Math.max(layers.length - 1, 1);
  const x = (index) => left + (index / span) * (width - left - right);
  const y = (value) => {
    const power = Math.min(Math.max(Math.log10(value), low), high);
    return top + ((high - power) / (high - low)) * (height - top - bottom);
  };
  const add = (tag, attributes, text = "") => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
  };
  const rule = (value, kind) => add("path", { class: kind, d: `M${left} ${y(value)}H${width - right}` });

  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (let power = low; power <= high; power += 2) {
    rule(10 ** power, "grid");
    add("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, `1e${power}`);
  }
  for (const index of new Set([0, 0.25, 0.5, 0.75, 1].map((share) => Math.round(share * (layers.length - 1))))) {
    add("text", { x: x(index), y: height - 6, "text-anchor": index === span ? "end" : "middle" }, index);
  }
  rule(limit, "limit");
  for (const { value, kind, dots } of series) {
    const points = layers.filter((layer) => value(layer) !== null).map((layer) => `${x(layer.index)} ${y(value(layer))}`);
    const d = points.map((point, i) => (dots ? `M${point}h0` : `${i ? "L" : "M"}${point}h0`)).join("");
    add("path", { class: kind, d, "stroke-width": dots || 1.6 });
  }

  const pointedAt = (event) => {
    const box = svg.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * width - left) / (width - left - right);
    return layers[Math.min(Math.max(Math.round(share * span), 0), layers.length - 1)];
  };
  svg.onmousemove = (event) => {
    const layer = pointedAt(event);
    byId("pointed").textContent =
      `#${layer.index} ${layer.node} (${layer.op_type}): error ${figure(layer.error)}, ` +
      `added ${figure(layer.isolated_error)}, peak ${figure(layer.peak)}`;
  };
  svg.onclick = (event) => {
    byId("search").value = pointedAt(event).node;
    show({});
  };
}

plot(byId("error-plot"), [-6, 2], threshold, [
  { kind: "second", value: (layer) => layer.isolated_error, dots: layers.length > 300 ? 2.5 : 5 },
  { kind: "first", value: (layer) => layer.error },
]);
plot(byId("range-plot"), [-2, 8], 65504, [
  { kind: "first", value: (layer) => layer.peak },
  { kind: "bad", value: (layer) => (layer.harmful ? (layer.peak ?? Infinity) : null), dots: 8 },
]);
drawTable();
