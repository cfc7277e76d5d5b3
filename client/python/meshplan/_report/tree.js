// The module tree of tree.py. Only the rows that are unfolded become elements, and users' names
// only ever become text.
"use strict";

const MAX_ROWS = 1500;
const FIRST_ROWS = 32; // At first, whole levels of modules are unfolded, up to this many rows.

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Finds a text. In it "{0-2,5}", as names are printed, also stands for each of those layers.
function finder(query) {
  const source = query.split(/(\{\d{1,5}(?:[-,]\d{1,5})*\})/).map((part, index) => {
    const literal = part.replace(/[^\w\s]/g, "\\$&");
    if (index % 2 === 0) return literal;
    const numbers = part.slice(1, -1).split(",").flatMap((range) => {
      const [first, last = first] = range.split("-").map(Number);
      return Array.from({ length: Math.min(last - first + 1, MAX_ROWS) }, (_, step) => first + step);
    });
    return `(?:${literal}|(?<![^.])(?:${numbers.join("|")})(?![^.]))`;
  });
  return new RegExp(source.join(""), "i");
}

class Tree {
  constructor(section, { root, cells }) {
    Object.assign(this, { root, cells, query: "", matches: 0, rows: [] });
    this.body = section.querySelector("tbody");
    this.status = section.querySelector("output");
    this.index(root, "", 0);

    section.querySelector("input").addEventListener("input", ({ target }) => {
      this.query = target.value.trim().replace(/(\}\S*)\s+x\d+$/, "$1"); // A block has its count.
      this.finder = finder(this.query);
      this.search(root, false);
      this.matches = [...this.visible(root)].filter((row) => row.isMatch).length;
      this.query ? this.render() : this.unfoldFirstLevels();
    });
    for (const button of section.querySelectorAll("[data-opens]")) {
      button.addEventListener("click", () => {
        this.unfold(button.dataset.opens === "true" ? Infinity : 1);
        this.render();
      });
    }
    this.unfoldFirstLevels();
  }

  // Gives each row its depth, its whole name, and the text that a search looks in.
  index(row, prefix, depth) {
    const path = depth === 0 && row.name === "(model)" ? "" : prefix + row.name;
    const [kind, what, placement] = this.cells[row.cells];
    const details = kind === "module" ? "" : `${what}\n${placement}`;
    Object.assign(row, { depth, path, details, shown: true });
    this.rows.push(row);
    row.members?.forEach((member) => this.index(member, prefix, depth));
    row.children?.forEach((child) => this.index(child, path && `${path}.`, depth + 1));
  }

  // Shows the rows that match, with all around and inside them, and opens the way to them. Returns
  // where the matches are, so that layers stay folded if they match alike.
  search(row, isInsideMatch) {
    const matches = this.finder.test(row.path) || this.finder.test(row.details);
    row.isMatch = this.query !== "" && matches && !isInsideMatch;
    const inside = isInsideMatch || row.isMatch;
    const found = (row.members ?? row.children ?? []).map((each) => this.search(each, inside));
    const hasMatch = found.some(Boolean);
    row.isApart = row.members !== undefined && new Set(found).size > 1;
    row.shown = matches || inside || hasMatch;
    row.open = hasMatch;
    if (row.members && !row.isApart && found[0] === "*") {
      Object.assign(row, { isMatch: true, open: false });
    }
    return row.isMatch ? "*" : hasMatch ? `(${found})` : "";
  }

  unfold(levels) {
    for (const row of this.rows) row.open = row.depth < levels;
  }

  unfoldFirstLevels() {
    this.unfold(1);
    let level = childrenOf(this.root);
    let room = FIRST_ROWS - level.length;
    while (level.length) {
      const holders = level.filter((row) => childrenOf(row).some((x) => childrenOf(x).length));
      level = holders.flatMap(childrenOf);
      room -= level.length;
      if (room < 0) break;
      for (const row of holders) row.open = true;
    }
    this.render();
  }

  *visible(row) {
    if (!row.shown) return;
    if (row.isApart) {
      for (const member of row.members) yield* this.visible(member);
      return;
    }
    yield row;
    if (row.open) for (const child of childrenOf(row)) yield* this.visible(child);
  }

  render(focused) {
    const rows = [...this.visible(this.root)];
    this.body.replaceChildren(...rows.slice(0, MAX_ROWS).map((row) => this.line(row)));
    this.body.children[rows.indexOf(focused)]?.querySelector("button").focus();
    const notes = [];
    if (this.query) notes.push(this.matches === 1 ? "1 match" : `${this.matches || "No"} matches`);
    if (rows.length > MAX_ROWS) notes.push(`the first ${MAX_ROWS} of ${rows.length} rows`);
    this.status.textContent = notes.join(", ");
  }

  line(row) {
    const [kind, what, placement, explanation, parameters, ...amounts] = this.cells[row.cells];
    const label = element(childrenOf(row).length ? "button" : "span", "", row.name);
    label.title = row.path;
    if (childrenOf(row).length) {
      label.setAttribute("aria-expanded", row.open);
      label.addEventListener("click", () => {
        row.open = !row.open;
        this.render(row);
      });
    }
    const name = element("td", "name");
    name.style.setProperty("--depth", row.depth);
    name.append(label);
    if (row.members) name.append(element("small", "count", `each of ${row.members.length}`));
    const placed = Object.assign(element("td", "placement", placement), { title: explanation });
    const line = element("tr", row.isMatch ? `${kind} match` : kind);
    line.append(name, element("td", "what", what), element("td", "number", parameters), placed);
    if (kind === "parameter") placed.colSpan += amounts.length;
    else line.append(...amounts.map((amount) => element("td", "number", amount)));
    return line;
  }
}

// Equal layers are shown by the first of them.
function childrenOf(row) {
  return (row.members?.[0] ?? row).children ?? [];
}
