/** Who may use the API and the dashboard. They show clients' names and addresses, and queues' names. */

import type { Context } from "hono";
import { timingSafeEqual } from "hono/utils/buffer";
import type { Config } from "../config/config.ts";
import { isLoopback } from "../support/loopback.ts";

export interface Denial {
  readonly status: 401 | 403;
  readonly error: string;
}

export async function denialOf(
  { req }: Context,
  config: Pick<Config, "admin" | "adminToken">,
): Promise<Denial | undefined> {
  if (config.adminToken !== undefined) {
    const given = /^Bearer +(\S+)$/i.exec(req.header("authorization") ?? "")?.[1];
    if (given !== undefined && (await timingSafeEqual(given, config.adminToken))) return undefined;
    const fault = given ? "the one given is wrong" : "none was given";
    return { status: 401, error: `this call needs the proxy's adminToken, and ${fault}` };
  }
  if (!isLoopback(config.admin.host)) {
    return {
      status: 403,
      error: "the admin address is not loopback, so this needs adminToken in the config",
    };
  }
  // A site that points its own name at 127.0.0.1 is same-origin to the browser, but keeps that name.
  if (isLoopback(new URL(req.url).hostname)) return undefined;
  return { status: 403, error: "without adminToken, calls must be addressed to localhost or 127.0.0.1" };
}
