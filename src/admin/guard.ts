/** Who may make an admin call that changes anything. */

import { createHash, timingSafeEqual } from "node:crypto";
import type { MiddlewareHandler } from "hono";
import type { Config } from "../config/config.ts";
import { isLoopback } from "../support/loopback.ts";

export type GuardConfig = Pick<Config, "admin" | "adminToken">;

/** Lets reads through. `config` is asked on each call, so a reload can change the token. */
export function guard(config: () => GuardConfig): MiddlewareHandler {
  return async (context, next) => {
    const { method } = context.req;
    if (method === "GET" || method === "HEAD") return next();
    const { admin, adminToken } = config();
    const header = (name: string): string | undefined => context.req.header(name);
    const host = header("host") ?? "";

    if (isCrossSite(host, header("origin"), header("sec-fetch-site"))) {
      return context.json({ error: "another site's page may not change the fleet" }, 403);
    }
    if (adminToken !== undefined) {
      const given = /^Bearer +(\S+)$/i.exec(header("authorization") ?? "")?.[1];
      if (given !== undefined && timingSafeEqual(digest(given), digest(adminToken))) return next();
      const error = `this call needs the proxy's adminToken, and ${given ? "the one given is wrong" : "none was given"}`;
      return context.json({ error }, 401, { "www-authenticate": "Bearer" });
    }
    if (!isLoopback(admin.host)) {
      return context.json(
        { error: "the admin address is not loopback, so changes need adminToken in the config" },
        403,
      );
    }
    // A site that points its own name at 127.0.0.1 is same-origin to the browser, but keeps that name.
    if (!isLoopback(URL.parse(`http://${host}`)?.hostname ?? "")) {
      return context.json(
        { error: "without adminToken, changes must be addressed to localhost or 127.0.0.1" },
        403,
      );
    }
    return next();
  };
}

/** Browsers send Origin with every such call, and no page can set or drop it. Other clients send neither. */
function isCrossSite(host: string, origin: string | undefined, site: string | undefined): boolean {
  if (site !== undefined) return site !== "same-origin";
  return origin !== undefined && URL.parse(origin)?.host !== host;
}

function digest(text: string): Buffer {
  return createHash("sha256").update(text).digest();
}
