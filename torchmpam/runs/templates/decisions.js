// A reviewer's decisions: kept in the browser, and saved and loaded as the CSV that `export` and `compare` take.

const COLUMNS = ["case", "structure", "decision", "comment"];
const DECISIONS = { "": "", accept: "accept", accepted: "accept", reject: "reject", rejected: "reject" };
const plain = (name) => name.normalize("NFKC").toLowerCase().replace(/[\s_-]/g, "");

// A case that is segmented again has another stamp, and so is undecided. The structure "" is the whole case.
const keyOf = (scan, structure) => JSON.stringify(["torchmpam", scan.stamp ?? location.pathname, scan.name, structure]);
const decisionOf = (scan, structure) => ({ decision: "", comment: "", ...JSON.parse(localStorage.getItem(keyOf(scan, structure))) });
const partsOf = (scan) => ["", ...(scan.structures.length > 1 ? scan.structures.map(([name]) => name) : [])];

function decide(scan, structure, change) {
  localStorage.setItem(keyOf(scan, structure), JSON.stringify({ ...decisionOf(scan, structure), ...change }));
}

function decisionsAsCsv() {
  // The apostrophe keeps a spreadsheet from running text as a formula.
  const cell = (text) => `"${text.replace(/^'*\s*[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  const rows = cases.flatMap((scan) => partsOf(scan).flatMap((structure) => {
    const { decision, comment } = decisionOf(scan, structure);
    return decision || comment ? [[scan.name, structure, decision, comment].map(cell)] : [];
  }));
  const text = [COLUMNS, ...rows].map((row) => `${row.join(",")}\r\n`).join("");
  return /^\p{ASCII}*$/u.test(text) ? text : `\ufeff${text}`;
}

function parseCsv(text, separator) {
  const rows = [[]], cells = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${separator}\\r\\n]*))(${separator}|\\r\\n?|\\n|$)`, "g");
  for (const [, quoted, bare, end] of text.matchAll(cells)) {
    rows.at(-1).push((quoted?.replaceAll('""', '"') ?? bare.trim()).replace(/^'('*\s*[=+\-@])/, "$1"));
    if (end !== separator) rows.push([]);
  }
  return rows;
}

// Takes all of a file's rows, or else throws and takes none.
function loadDecisions(text) {
  const isHeader = (row) => ["case", "decision"].every((column) => row.map(plain).includes(column));
  const rows = [",", ";", "\t"].map((separator) => parseCsv(text, separator)).find((each) => each.some(isHeader));
  if (!rows) throw new Error("it has no header with the columns case and decision");
  const start = rows.findIndex(isHeader), places = COLUMNS.map((column) => rows[start].map(plain).indexOf(column));
  const byName = new Map(cases.map((scan) => [scan.name, scan]));
  const changes = rows.slice(start + 1).filter((row) => row.some(Boolean)).map((row) => {
    const [name, part, word, comment] = places.map((place) => row[place] ?? "");
    const scan = byName.get(name), decision = DECISIONS[plain(word)];
    if (!scan) throw new Error(`there is no case ${name}`);
    const isWhole = scan.structures.length === 1 && plain(scan.structures[0][0]) === plain(part);
    const structure = isWhole ? "" : partsOf(scan).find((each) => plain(each) === plain(part));
    if (structure === undefined) throw new Error(`${name} has no structure ${part}`);
    if (typeof decision !== "string") throw new Error(`a decision is accept or reject, not ${word}`);
    return [scan, structure, { decision, comment }];
  });
  changes.forEach((change) => decide(...change));
  return changes.length;
}
