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
} from "./base/errors.ts";
export type * from "./base/types.ts";
