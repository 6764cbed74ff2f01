// A live table that filters, sorts and pages, so that the page holds few rows however many there are.

import { button, h, keyedList, setAttribute, setText } from "./dom.js";
import { count } from "./format.js";
import { notice } from "./forms.js";

const PAGE_ROWS = 50;
const collator = new Intl.Collator("en", { numeric: true });

/** `kind` holds the cells' classes: "number", "minor" (left out on a narrow screen), "name". */
export function textColumn(title, value, kind = "") {
  return { title, value, kind, cell: (td) => (row) => setText(td, value(row)) };
}

export function numberColumn(title, value, format = count, kind = "") {
  const cell = (td) => (row) => {
    setText(td, format(value(row)));
    td.classList.toggle("quiet", !value(row));
  };
  return { title, value, cell, numeric: true, kind: `number ${kind}` };
}

/** A column's `cell(td, firstRow)` fills a new cell, and may return a function that updates it. */
export function liveTable({ noun, columns, keyOf, empty, tools = [] }) {
  let rows = null;
  let page = 0;
  let order = { column: columns[0], sign: 1 };

  const filter = h("input", {
    type: "search",
    placeholder: `Filter ${noun}`,
    "aria-label": `Filter ${noun}`,
    oninput: () => turnTo(0),
  });
  const range = h("span.range");
  const previous = button("Previous", () => turnTo(page - 1));
  const next = button("Next", () => turnTo(page + 1));
  const pager = h("span.buttons", { hidden: true }, previous, next);
  const heads = columns.map((column) => {
    const title = column.value ? button(column.title, () => sortBy(column), "sort") : column.title;
    return h("th", { scope: "col", class: column.kind }, title);
  });
  const body = h("tbody");
  const head = h("thead", h("tr", heads));
  const table = h("table", { "aria-label": noun, tabindex: -1 }, head, body);
  const placeholder = h("p.placeholder", "Loading…");
  const error = notice("bad");
  const toolbar = h("div.toolbar", filter, range, pager, tools);
  const showRows = keyedList(body, keyOf, createRow);
  let shown = new Map();

  function createRow(first) {
    const cells = columns.map((column) => h("td", { class: column.kind }));
    const updates = columns.map((column, index) => column.cell(cells[index], first));
    return { element: h("tr", cells), update: (row) => updates.forEach((each) => each?.(row)) };
  }

  function turnTo(wanted) {
    page = wanted;
    if (rows) render();
  }

  function sortBy(column) {
    order = { column, sign: column === order.column ? -order.sign : column.numeric ? -1 : 1 };
    turnTo(0);
  }

  function matching() {
    const words = filter.value.trim().toLowerCase();
    const searched = columns.filter((column) => column.value && !column.numeric);
    const matches = (row) => searched.some(({ value }) => value(row).toLowerCase().includes(words));
    const { value, numeric } = order.column;
    const compare = numeric ? (a, b) => (a ?? -1) - (b ?? -1) : collator.compare;
    return rows.filter(matches).sort((a, b) => order.sign * compare(value(a), value(b)));
  }

  function render() {
    const found = matching();
    const lastPage = Math.max(Math.ceil(found.length / PAGE_ROWS) - 1, 0);
    page = Math.min(Math.max(page, 0), lastPage);
    const first = page * PAGE_ROWS;
    const visible = found.slice(first, first + PAGE_ROWS);
    const span = `${count(first + 1)}–${count(first + visible.length)} of ${count(found.length)}`;
    setText(range, visible.length && visible.length < rows.length ? span : "");

    // The row that has the focus stays, even if fresh figures sort it onto another page.
    const [heldKey] =
      [...shown].find(([, row]) => row.element.contains(document.activeElement)) ?? [];
    const held = found.find((row) => keyOf(row) === heldKey);
    if (held && !visible.includes(held)) visible.push(held);
    if (heldKey !== undefined && !held) table.focus({ preventScroll: true });
    shown = showRows(visible);

    pager.hidden = lastPage === 0;
    previous.ariaDisabled = page === 0;
    next.ariaDisabled = page === lastPage;
    setText(placeholder, found.length ? "" : rows.length ? `No ${noun} match the filter.` : empty);
    const direction = order.sign > 0 ? "ascending" : "descending";
    heads.forEach((th, i) =>
      setAttribute(th, "aria-sort", columns[i] === order.column && direction),
    );
  }

  return {
    element: h("div.listing", toolbar, error.element, table, placeholder),
    show(fresh) {
      rows = fresh;
      error.say();
      render();
    },
    fail(failure) {
      error.say(`Cannot list the ${noun}: ${failure.message}`);
      if (!rows) setText(placeholder, "");
    },
  };
}
