export { connect } from "./client.ts";
export {
  DeadLetterError,
  type ErrorCode,
  HandlerAbortedError,
  HandlerError,
  type HandlerErrorOptions,
  ReplyError,
  RequeueError,
  SendError,
  WarrenError,
} from "./base/errors.ts";
export { testMessage } from "./consume/message.ts";
export type * from "./base/types.ts";
