"use strict";
const body = document.querySelector("tbody");
const headers = [...document.querySelectorAll("th")];
const compareNaturally = new Intl.Collator(undefined, { numeric: true }).compare;

headers.forEach((header, column) => {
  header.querySelector("button")?.addEventListener("click", () => {
    const numeric = "numeric" in header.dataset;
    const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
    const getSortKey = (row) => row.cells[column].dataset.key ?? row.cells[column].textContent;
    const compareKeys = (a, b) => (numeric ? a - b : compareNaturally(a, b)) * (descending ? -1 : 1);
    // Unknown values sort last in both directions.
    const isUnknown = (row) => getSortKey(row) === "";
    body.append(...[...body.rows].sort((a, b) => isUnknown(a) - isUnknown(b) || compareKeys(getSortKey(a), getSortKey(b))));
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.ariaSort = descending ? "descending" : "ascending";
  });
});
