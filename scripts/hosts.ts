/** The page in Chromium, with a second proxy on another host that it can reach only through the brokers. */

import assert from "node:assert/strict";
import { obtainBrowser, startBrowser } from "../test/admin/browser.ts";
import { press, untilShown } from "../test/admin/demo.ts";
import { findersOf, WIDE } from "../test/admin/page.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { ADMIN, cleanup, startNode, startWarren, until } from "../test/support/index.ts";
import { enterOwnNetwork, FAR_HOST, NEAR_HOST } from "./own-network.ts";

const FAR_PORT = 5672;

await obtainBrowser();
const { addHost } = await enterOwnNetwork();

async function check() {
  const far = await addHost();
  const [browser, ...nodes] = await Promise.all([
    startBrowser(),
    startNode("a", { host: NEAR_HOST }),
    startNode("b", { host: NEAR_HOST }),
  ]);
  const warren = await startWarren({ nodes });
  // Its admin address is its own host's loopback.
  await startWarren(
    { nodes, listen: `${FAR_HOST}:${FAR_PORT}`, workers: 2 },
    { commandPrefix: far.enter, waitFor: "nothing" },
  );
  const page = await browser.newPage({ viewport: WIDE });
  const { panel, summary } = findersOf(() => page);
  const shows = (what: string, read: () => Promise<string>, pattern: RegExp) =>
    until(async () => pattern.test(await read()), { what }).then(
      () => console.log(`ok: ${what}`),
      async () => assert.match(await read(), pattern, what),
    );
  const proxies = () => panel("Proxies").innerText();
  const everything = () => page.locator("main").innerText();
  const farWorkers = new RegExp(`(:${FAR_PORT}\\b[^]*?ready[^]*){2}`);
  await page.goto(warren.adminUrl);
  await shows("both workers of the far proxy are listed", proxies, farWorkers);

  const farUrl = `amqp://${ADMIN.username}:${ADMIN.password}@${FAR_HOST}:${FAR_PORT}`;
  const ledger = new Ledger();
  await (await ledger.channel(farUrl)).assertQueue("jobs");
  await ledger.consume(warren.url, "jobs");
  await ledger.publish(farUrl, { routingKey: "jobs" });
  const farClient = new RegExp(`through \\S+:${FAR_PORT}`);
  await shows("its publisher is among the clients", everything, farClient);

  await press(page, "Drain node a");
  await untilShown(page, "a", "drained");
  await ledger.flowing();
  await ledger.caughtUp();
  await press(page, "Undrain node a");
  await shows("it follows a drain that the near page began and ended", summary, /^Healthy/);

  await far.cut();
  await shows(
    "a proxy that is cut off leaves no old figures",
    everything,
    new RegExp(`^(?![^]*:${FAR_PORT}\\b)`),
  );
  await far.mend();
  await shows("it is listed again after a cut", proxies, farWorkers);
  await ledger.flowing();
  const { lost, errors } = await ledger.finish();
  assert.deepEqual({ lost, errors }, { lost: 0, errors: [] });
  console.log(`ok: none of ${ledger.confirmed} confirmed messages is lost`);
}

await check().finally(cleanup);
process.exit(0);
