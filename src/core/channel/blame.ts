import { Refusal } from "../../amqp/refusal.ts";
import type { Task } from "../upstream/call.ts";

/** Runs a check that the proxy makes for a client's method. Its refusal names that method, by its id. */
export function* blaming<Result>(id: number, check: Task<Result>): Task<Result> {
  try {
    return yield* check;
  } catch (error) {
    throw error instanceof Refusal
      ? new Refusal({ ...error.reason, classId: id >>> 16, methodId: id & 0xffff })
      : error;
  }
}
