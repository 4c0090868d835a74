import type { Locator, Page } from "playwright-core";

export const WIDE = { width: 1280, height: 900 };

/** Finders for the page that `current` gives, which a test may open later. */
export function findersOf(current: () => Page) {
  return {
    panel: (name: string | RegExp) => current().getByRole("region", { name, exact: true }),
    rowOf: (within: Locator, name: string) =>
      within.getByRole("row").filter({ has: current().getByRole("rowheader", { name }) }),
    cell: (row: Locator, label: string) => row.locator(`[data-label^="${label}"]`).innerText(),
    summary: () => current().locator(".summary").innerText(),
  };
}
