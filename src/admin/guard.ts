/** Keeps other sites' pages from making an admin call that changes anything. */

import type { MiddlewareHandler } from "hono";

export const guard: MiddlewareHandler = async (context, next) => {
  const { req } = context;
  if (req.method === "GET" || req.method === "HEAD") return next();
  if (!isCrossSite(req.header("host") ?? "", req.header("origin"), req.header("sec-fetch-site")))
    return next();
  return context.json({ error: "another site's page may not change the fleet" }, 403);
};

/** Browsers send Origin with every such call, and no page can set or drop it. Other clients send neither. */
function isCrossSite(host: string, origin: string | undefined, site: string | undefined): boolean {
  if (site !== undefined) return site !== "same-origin";
  return origin !== undefined && URL.parse(origin)?.host !== host;
}
