// A handler is a plain function. To test it without a broker: price(testMessage({ item: "tea", count: 2 })).

import { HandlerError } from "warrenmq";

const PRICES = new Map([
  ["tea", 4],
  ["cake", 6],
]);

export function price({ body }) {
  if (!PRICES.has(body.item)) throw new HandlerError(`there is no ${body.item}`, { reason: "unknown-item" });
  return { total: PRICES.get(body.item) * body.count };
}
