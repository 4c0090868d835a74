import { UserError } from "../../support/errors.ts";
import type { Duration } from "./options.ts";

export type ErrorCode =
  | "INVALID_OPTION"
  | "INVALID_URL"
  | "INVALID_BODY"
  | "LOGIN_REFUSED"
  | "PASSWORD"
  | "VHOST_REFUSED"
  | "CERTIFICATE"
  | "UNREACHABLE"
  | "CONNECTION_LOST"
  | "REFUSED"
  | "UNROUTABLE"
  | "BUFFER_FULL"
  | "TIMEOUT"
  | "ABORTED"
  | "CLOSED"
  | "HANDLER_FAILED"
  | "INVALID_REPLY"
  | "LEASE_LOST"
  | "REDIS_UNREACHABLE"
  | "REDIS_REFUSED"
  | "UNKNOWN_MASTER";

/** Every error that the SDK raises. `code` is stable, and no message holds a password. */
export class WarrenError extends UserError {
  override readonly name: string = "WarrenError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** A send that was not confirmed. */
export class SendError extends WarrenError {
  override readonly name: string = "SendError";
  /** Sending again under this id is safe either way, since consumers suppress the duplicate. */
  readonly messageId: string;
  /** If false, no queue has the message and none will. */
  readonly maybeSent: boolean;

  constructor(
    code: ErrorCode,
    message: string,
    details: ErrorOptions & { readonly messageId: string; readonly maybeSent: boolean },
  ) {
    super(code, `${message}; the message ${details.maybeSent ? "may have been" : "was not"} sent`, details);
    this.messageId = details.messageId;
    this.maybeSent = details.maybeSent;
  }
}

/** The answer to a request whose handler failed. The message is that of the handler's error. */
export class ReplyError extends WarrenError {
  override readonly name: string = "ReplyError";
  /** As on a dead letter: "error", "timeout", "invalid", or the handler's own. */
  readonly reason: string;

  constructor(message: string, reason: string) {
    super("HANDLER_FAILED", message);
    this.reason = reason;
  }
}

/** The reason of a handler's signal. Only "TIMEOUT" spends an attempt. */
export class HandlerAbortedError extends WarrenError {
  override readonly name: string = "HandlerAbortedError";
  declare readonly code: "TIMEOUT" | "LEASE_LOST" | "CLOSED";
}

export interface HandlerErrorOptions extends ErrorOptions {
  /** A word for the kind of failure, such as "cpu". It becomes the header `x-warren-reason`. */
  readonly reason?: string | undefined;
  /** Its last 8 KiB become the header `x-warren-stderr`. */
  readonly stderr?: string | undefined;
}

/** Thrown by a handler: retried like any error, with more to put on the dead letter. */
export class HandlerError extends Error {
  override readonly name: string = "HandlerError";
  readonly reason: string | undefined;
  readonly stderr: string | undefined;

  constructor(message: string, options: HandlerErrorOptions = {}) {
    super(message, options);
    this.reason = options.reason;
    this.stderr = options.stderr;
  }
}

/** Thrown by a handler: no retry would help, so the message is dead-lettered at once. */
export class DeadLetterError extends HandlerError {
  override readonly name: string = "DeadLetterError";
}

/** Thrown by a handler: the message was not at fault, and comes again without spending an attempt. */
export class RequeueError extends Error {
  override readonly name: string = "RequeueError";
  /** The consumer holds the message this long first. 100 ms. */
  readonly delay: Duration | undefined;
  /** Or it holds the message until this settles. */
  readonly until: Promise<unknown> | undefined;

  constructor(
    message = "put back by its handler",
    options: ErrorOptions & { readonly delay?: Duration; readonly until?: Promise<unknown> } = {},
  ) {
    super(message, options);
    this.delay = options.delay;
    this.until = options.until;
  }
}
