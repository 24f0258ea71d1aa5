"use strict";
const body = document.querySelector("tbody");
const rows = [...body.rows];
const headings = [...document.querySelectorAll("th")];
const filter = document.querySelector("input");
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading, column) {
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  // The largest figures come first, at the first click.
  const descending = before ? before === "ascending" : isNumber && column > 0;
  const compare = isNumber
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => collator.compare(a.textContent, b.textContent);
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const sorted = [...rows].sort((a, b) => (descending ? -1 : 1) * compare(a.cells[column], b.cells[column]));
  body.replaceChildren(...sorted);
}

function showMatches() {
  const wanted = filter.value.toLowerCase();
  const shareColumn = headings.findIndex((heading) => heading.textContent === "share");
  for (const row of rows) {
    row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
  const shown = rows.filter((row) => !row.hidden);
  const share = shown.reduce((sum, row) => sum + Number(row.cells[shareColumn].dataset.value), 0);
  document.querySelector("output").value = wanted ? `${shown.length} row(s), ${(100 * share).toFixed(1)}% of the run` : "";
}

headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(heading, column)));
filter.addEventListener("input", showMatches);
document.addEventListener("click", (event) => {
  if (event.target.closest("a") && filter.value) {
    filter.value = ""; // the row that the link leads to may be hidden
    showMatches();
  }
});
