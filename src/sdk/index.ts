/// <reference lib="es2022" preserve="true" />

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
export { testMessage } from "./test-message.ts";
export type * from "./base/types.ts";
