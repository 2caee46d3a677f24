// The list of cases, the chosen one's details, and the keys. All text enters the page as text, never as markup.

const WORST_FIRST = ["error", "not_found", "doubtful", "ok"];
const $ = (id) => document.getElementById(id);
const viewer = new Viewer([...document.querySelectorAll(".planes figure")]);
const state = { listed: [], scan: null, part: "", sort: "status", direction: 1 };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const recordOf = (scan, part) => (part ? scan.structures.find(([name]) => name === part)?.[1] : scan);
const row = (cells, onclick, isSelected) => element("tr", { onclick, ariaSelected: isSelected }, ...cells.map((cell) => element("td", {}, cell)));

function verdictCells({ status, confidence, volume_ml, truncated }) {
  const volume = volume_ml ? `${Number(volume_ml.toPrecision(4))}${truncated ? ", cut" : ""}` : "";
  return [element("span", { className: `status ${status}` }, status.replace("_", " ")), confidence.toFixed(2), volume];
}

function decisionSummary(scan) {
  const [whole, ...parts] = partsOf(scan).map((part) => decisionOf(scan, part).decision);
  const rejected = parts.filter((each) => each === "reject").length;
  return [whole || (parts.includes("accept") ? "in part" : ""), rejected ? `${rejected} rejected` : ""].filter(Boolean).join(", ");
}

function filterAndSort() {
  const part = $("structure").value, limit = (id, otherwise) => ($(id).value === "" ? otherwise : $(id).valueAsNumber);
  const passes = (scan, record = recordOf(scan, part)) => record
    && scan.name.toLowerCase().includes($("search").value.toLowerCase())
    && ["", record.status].includes($("status").value)
    && record.confidence <= limit("confidence", 1)
    && record.volume_ml >= limit("least", 0) && record.volume_ml <= limit("most", Infinity);
  const key = (scan, record = recordOf(scan, part)) => ({
    name: () => scan.name, decision: () => decisionSummary(scan), status: () => 2 * WORST_FIRST.indexOf(record.status) + record.confidence,
  })[state.sort]?.() ?? record[state.sort];
  const words = new Intl.Collator(undefined, { numeric: true });
  state.listed = cases.filter((scan) => passes(scan)).map((scan) => [key(scan), scan])
    .sort(([a], [b]) => state.direction * (typeof a === "string" ? words.compare(a, b) : a - b)).map(([, scan]) => scan);
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentElement.ariaSort = button.dataset.sort !== state.sort ? null : state.direction > 0 ? "ascending" : "descending";
  }
  $("count").textContent = `${state.listed.length} of ${cases.length} cases`;
  $("cases").replaceChildren(...state.listed.map(listRow));
}

function listRow(scan) {
  const cells = [scan.name, ...verdictCells(recordOf(scan, $("structure").value)), decisionSummary(scan)];
  return row(cells, () => choose(scan), scan === state.scan);
}

function refreshRow(scan) {
  $("cases").children[state.listed.indexOf(scan)]?.replaceWith(listRow(scan));
}

function showDetails() {
  const { scan, part } = state;
  $("structures").replaceChildren(...partsOf(scan).map((name) => {
    const record = recordOf(scan, name), { decision, comment } = decisionOf(scan, name), label = element("span", {}, name || "Whole case");
    const colour = viewer.scan?.structures.find((each) => each.name === name)?.colour;
    if (colour) label.prepend(element("span", { className: "swatch", style: `background: ${cssColour(colour)}` }));
    return row([label, ...verdictCells(record), record.dice?.toFixed(3) ?? "", decision, comment], () => choosePart(name), name === part);
  }));
  $("comment").value = decisionOf(scan, part).comment;
  refreshRow(scan);
}

// The view goes to the most uncertain place of the structure, or of the least confident one.
function choosePart(part) {
  state.part = part;
  const found = viewer.scan?.structures ?? [], confidence = (each) => recordOf(state.scan, each.name).confidence;
  const shown = part ? found.find((each) => each.name === part) : found.toSorted((a, b) => confidence(a) - confidence(b))[0];
  viewer.show(viewer.scan, shown?.place);
  showDetails();
}

async function choose(scan) {
  if (!scan) return;
  const before = state.scan, filtered = $("structure").value;
  state.scan = scan;
  refreshRow(before);
  $("name").textContent = scan.name;
  $("remarks").textContent = [scan.error, scan.reason, scan.later_error && `This result is from an earlier run. A later one failed: ${scan.later_error}`]
    .filter(Boolean).join(" ");
  $("surfaces").replaceChildren();
  viewer.show(null);
  choosePart(partsOf(scan).includes(filtered) ? filtered : "");
  $("cases").querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
  if (scan.status === "error") return;
  const loaded = await loadCase(scan.name).catch(() => null);
  if (scan !== state.scan) return;
  if (!loaded) return $("remarks").append(` Its pictures are not in the folder "${folder}" beside this page.`);
  viewer.show(loaded);
  choosePart(state.part);
  $("surfaces").replaceChildren(...(loaded.surfaces ?? []).map(([view, src]) => element("figure", {},
    element("img", { src, alt: view }), element("figcaption", {}, `${view}; red is ${loaded.red.toFixed(1)} mm of uncertainty`))));
}

function change(values) {
  decide(state.scan, state.part, values);
  showDetails();
}

const beside = (items, item, step) => items[items.indexOf(item) + step] ?? item;
const KEYS = {
  j: () => choose(beside(state.listed, state.scan, 1)),
  k: () => choose(beside(state.listed, state.scan, -1)),
  s: () => choosePart(beside(partsOf(state.scan), state.part, 1)),
  w: () => choosePart(beside(partsOf(state.scan), state.part, -1)),
  a: () => change({ decision: "accept" }),
  r: () => change({ decision: "reject" }),
  u: () => change({ decision: "" }),
  c: () => $("comment").focus(),
  o: () => $("outlines").click(),
  1: () => viewer.scroll(0, 0),
  2: () => viewer.scroll(0, 1),
  3: () => viewer.scroll(0, 2),
  arrowup: () => viewer.scroll(1),
  arrowdown: () => viewer.scroll(-1),
};

document.onkeydown = (event) => {
  if (event.target.matches("select, input:not([type=checkbox], [type=range], [type=file])")) {
    if (["Enter", "Escape"].includes(event.key)) event.target.blur();
  } else if (event.key.toLowerCase() in KEYS && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    KEYS[event.key.toLowerCase()]();
  }
};
Object.entries({ accept: "a", reject: "r", undo: "u" }).forEach(([id, key]) => { $(id).onclick = KEYS[key]; });
$("comment").oninput = ({ target }) => change({ comment: target.value });
$("outlines").onchange = ({ target }) => { viewer.showsOutlines = target.checked; viewer.draw(); };
for (const id of ["search", "structure", "status", "confidence", "least", "most"]) {
  $(id).oninput = ({ target }) => {
    filterAndSort();
    choose(state.listed[0]);
    if (target.matches("select")) target.blur();
  };
}
for (const button of document.querySelectorAll("[data-sort]")) {
  button.onclick = () => {
    Object.assign(state, { direction: state.sort === button.dataset.sort ? -state.direction : 1, sort: button.dataset.sort });
    filterAndSort();
  };
}
$("save").onclick = () => {
  const href = URL.createObjectURL(new Blob([decisionsAsCsv()], { type: "text/csv" }));
  element("a", { href, download: "decisions.csv" }).click();
};
$("load").onchange = async ({ target }) => {
  try {
    $("message").textContent = `Loaded ${loadDecisions(await target.files[0].text())} decision(s).`;
  } catch (error) {
    $("message").textContent = `Nothing was loaded: ${error.message}.`;
  }
  target.value = "";
  filterAndSort();
  showDetails();
};

const structureNames = new Set(cases.flatMap((scan) => scan.structures.map(([name]) => name)));
$("structure").append(...[...structureNames].map((name) => new Option(name, name)));
$("suggested")?.append(...suggested.map((name) => element("button", { onclick: () => choose(cases.find((scan) => scan.name === name)) }, name)));
filterAndSort();
choose(state.listed[0]);
