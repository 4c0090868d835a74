// Takes docs/dashboard.png from a real demo: npm run build && npx tsx scripts/screenshot.ts

import { setTimeout as sleep } from "node:timers/promises";
import { startBrowser } from "../test/admin/browser.ts";
import { press, startDemo, untilShown } from "../test/admin/demo.ts";
import { cleanup } from "../test/support/index.ts";

try {
  const [{ dashboardUrl }, browser] = await Promise.all([startDemo(), startBrowser()]);
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, deviceScaleFactor: 1.5 });
  await page.goto(dashboardUrl);
  // Long enough to fill the charts on both sides of the kill.
  await sleep(40_000);
  await press(page, "Kill node a");
  await untilShown(page, "a", "down");
  await page.mouse.move(0, 0);
  await sleep(20_000);
  await page.screenshot({ path: "docs/dashboard.png", fullPage: true });
} finally {
  await cleanup();
}
