export { connect } from "./client.ts";
export {
  DeadLetterError,
  type ErrorCode,
  HandlerAbortedError,
  HandlerError,
  type HandlerErrorOptions,
  RequeueError,
  SendError,
  WarrenError,
} from "./errors.ts";
export type * from "./types.ts";
