const CODES = {
  CONNECTION_FORCED: 320,
  ACCESS_REFUSED: 403,
  NOT_FOUND: 404,
  PRECONDITION_FAILED: 406,
  FRAME_ERROR: 501,
  COMMAND_INVALID: 503,
  CHANNEL_ERROR: 504,
  UNEXPECTED_FRAME: 505,
  RESOURCE_ERROR: 506,
  NOT_ALLOWED: 530,
  INTERNAL_ERROR: 541,
} as const;

/** The arguments that `connection.close` and `channel.close` share. */
export interface CloseReason {
  readonly replyCode: number;
  readonly replyText: string;
  readonly classId: number;
  readonly methodId: number;
}

export const NORMAL_CLOSE: CloseReason = { replyCode: 200, replyText: "Goodbye", classId: 0, methodId: 0 };

/** A reason worded as RabbitMQ words it. `cause` is the class and method id in one number. */
export function reason(code: keyof typeof CODES, text: string, cause = 0): CloseReason {
  const full = `${code} - ${text}`;
  return {
    replyCode: CODES[code],
    replyText: full.length > 255 ? `${full.slice(0, 252)}...` : full,
    classId: cause >>> 16,
    methodId: cause & 0xffff,
  };
}

/** The peer's fault. Codes from 500 close its connection, lower ones its channel. */
export class Refusal extends Error {
  readonly reason: CloseReason;

  constructor(closeReason: CloseReason) {
    super(closeReason.replyText);
    this.reason = closeReason;
  }
}

export function refuse(code: keyof typeof CODES, text: string, cause = 0): never {
  throw new Refusal(reason(code, text, cause));
}
