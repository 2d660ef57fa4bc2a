"use strict";
const { verdicts, cases, failures } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 100;
const FIELDS = ["target", "dtype", "verdict"];
const MARKS = { certified: "✓", refuted: "✗", error: "!", inconclusive: "?", unsupported: "–" };
const byId = (id) => document.getElementById(id);
const distinct = (items, field) => [...new Set(items.map((item) => item[field]))];
const worstFirst = (a, b) => verdicts.indexOf(a.verdict) - verdicts.indexOf(b.verdict);

// Strings become text nodes, so nothing in the results is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function grouped(items, field) {
  const groups = new Map(distinct(items, field).map((key) => [key, []]));
  items.forEach((item) => groups.get(item[field]).push(item));
  return groups;
}

function picture({ caption, rows }) {
  const width = Math.max(1, ...rows.map((row) => row.length));
  const canvas = element("canvas", { width, height: rows.length, role: "img", ariaLabel: caption });
  const scale = Math.min(20, Math.floor(256 / Math.max(width, rows.length)));
  canvas.style.width = `${width * scale}px`;
  const pen = canvas.getContext("2d");
  rows.forEach((row, y) =>
    [...row].forEach((share, x) => {
      pen.fillStyle = share === "0" ? "#8882" : `rgb(224 47 47 / ${0.28 + 0.08 * share})`;
      pen.fillRect(x, y, 1, 1);
    }),
  );
  return element("figure", {}, canvas, element("figcaption", {}, `Wrong elements, in red. ${caption}`));
}

function entry(item, open) {
  const badge = element("span", { className: `badge ${item.verdict}` }, item.verdict);
  const node = element("details", { open }, element("summary", {}, badge, element("code", {}, item.title)));
  const fill = () => {
    const body = element("div", {}, element("p", {}, item.facts), ...(item.pictures ?? []).map(picture));
    if (item.report) body.append(element("pre", {}, item.report));
    if (item.command) body.append(element("pre", { className: "command" }, item.command));
    node.append(body);
  };
  if (open) fill();
  else node.addEventListener("toggle", fill, { once: true });
  return node;
}

function list(id, noun, items, opened) {
  const [heading, body, more] = byId(id).children;
  heading.textContent = `${items.length.toLocaleString("en")} ${noun}${items.length === 1 ? "" : "s"}`;
  body.replaceChildren();
  more.onclick = () => {
    const shown = body.children.length;
    body.append(...items.slice(shown, shown + PAGE).map((item, i) => entry(item, shown + i < opened)));
    more.hidden = body.children.length === items.length;
  };
  more.onclick();
}

function cell(target, dtype, items) {
  if (!items) return element("td", {});
  const { verdict } = items.toSorted(worstFirst)[0];
  const count = items.filter((item) => item.verdict === verdict).length;
  const onclick = () => {
    byId("target").value = target;
    byId("dtype").value = dtype;
    drawLists();
  };
  const title = `${target} in ${dtype}: ${count} of ${items.length} ${verdict}`;
  const text = `${MARKS[verdict]} ${count}${count < items.length ? `/${items.length}` : ""}`;
  return element("td", {}, element("button", { className: verdict, title, ariaLabel: title, onclick }, text));
}

function drawGrid() {
  const dtypes = distinct(cases, "dtype");
  const head = element("tr", {}, ...["", ...dtypes].map((dtype) => element("th", { scope: "col" }, dtype)));
  const body = element("tbody", {});
  for (const [family, members] of grouped(matching(["verdict"]), "family")) {
    body.append(element("tr", {}, element("th", { colSpan: dtypes.length + 1 }, family)));
    for (const [target, items] of grouped(members, "target")) {
      const columns = grouped(items, "dtype");
      const cells = dtypes.map((dtype) => cell(target, dtype, columns.get(dtype)));
      body.append(element("tr", {}, element("th", { scope: "row" }, target), ...cells));
    }
  }
  document.querySelector("table").replaceChildren(element("thead", {}, head), body);
}

function matching(fields) {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const chosen = fields.map((field) => [field, byId(field).value]).filter(([, value]) => value);
  return cases.filter((item) => {
    const text = `${item.family} ${item.title}`.toLowerCase();
    return chosen.every(([field, value]) => item[field] === value) && words.every((word) => text.includes(word));
  });
}

function drawLists() {
  const items = matching(FIELDS).sort(worstFirst);
  const numbers = new Set(distinct(items, "failure"));
  const shown = failures.filter((_, number) => numbers.has(number));
  byId("failures").hidden = !shown.length;
  list("failures", "distinct failure", shown, 1);
  list("cases", "case", items, 0);
}

function draw() {
  drawGrid();
  drawLists();
}

for (const field of FIELDS) {
  byId(field).append(...distinct(cases, field).sort().map((value) => new Option(value, value)));
}
byId("filters").oninput = draw;
byId("filters").onreset = () => setTimeout(draw);
byId("filters").onsubmit = (event) => event.preventDefault();
draw();
