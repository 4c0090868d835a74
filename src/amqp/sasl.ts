/** The SASL exchange that begins an AMQP 1.0 connection. Warren reads no other part of that protocol. */

export const SASL_HEADER: Buffer = Buffer.from("AMQP\x03\x01\x00\x00", "latin1");
/** It follows the exchange, or comes first from a client that means to have none. */
export const AMQP_1_0_HEADER: Buffer = Buffer.from("AMQP\x00\x01\x00\x00", "latin1");

export const OUTCOME = { ok: 0, refused: 1, unavailable: 4 } as const;

const SASL_FRAME = 1;
const CODES = { mechanisms: 0x40, init: 0x41, outcome: 0x44 } as const;
const [LIST8, LIST32, SYMBOL8, BINARY32, UBYTE, SMALL_ULONG, ULONG] = [
  0xc0, 0xd0, 0xa3, 0xb0, 0x50, 0x53, 0x80,
];
const PLAIN = Buffer.from([SYMBOL8, 5, ...Buffer.from("PLAIN")]);

type Kind = keyof typeof CODES;

function long(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return bytes;
}

function encode(kind: Kind, ...fields: Buffer[]): Buffer {
  const list = Buffer.concat([long(fields.length), ...fields]);
  const rest = Buffer.concat([
    Buffer.of(2, SASL_FRAME, 0, 0, 0, SMALL_ULONG, CODES[kind], LIST32),
    long(list.length),
    list,
  ]);
  return Buffer.concat([long(4 + rest.length), rest]);
}

export const OFFER_OF_PLAIN: Buffer = encode("mechanisms", PLAIN);

export function encodePlainInit(response: Buffer): Buffer {
  return encode("init", PLAIN, Buffer.concat([Buffer.of(BINARY32), long(response.length), response]));
}

export function encodeOutcome(code: number): Buffer {
  return encode("outcome", Buffer.of(UBYTE, code));
}

/** The symbol or binary at the start of `bytes`, and what follows. Anything else reads as empty. */
function splitVariable(bytes: Buffer): [value: Buffer, rest: Buffer] {
  const width = { 0xa: 1, 0xb: 4 }[(bytes[0] ?? 0) >> 4];
  if (width === undefined || bytes.length <= width) return [Buffer.alloc(0), bytes];
  const end = 1 + width + bytes.readUIntBE(1, width);
  return [bytes.subarray(1 + width, end), bytes.subarray(end)];
}

/** A frame's fields, if it is of that kind. A descriptor has three spellings, and a list two. */
function fieldsOf(frame: Buffer, kind: Kind): Buffer | undefined {
  const body = frame.subarray(4 * (frame[4] ?? 0));
  if (frame[5] !== SASL_FRAME || body[0] !== 0) return undefined;
  const codeEnd = { [SMALL_ULONG]: 3, [ULONG]: 10 }[body[1] ?? 0];
  const [name, afterName] = splitVariable(body.subarray(1));
  const isKind = codeEnd ? body[codeEnd - 1] === CODES[kind] : name.toString() === `amqp:sasl-${kind}:list`;
  const list = codeEnd ? body.subarray(codeEnd) : afterName;
  const start = { [LIST8]: 3, [LIST32]: 9 }[list[0] ?? 0];
  return isKind && start ? list.subarray(start) : undefined;
}

export function decodeInit(frame: Buffer): { mechanism: string; response: Buffer } | undefined {
  const fields = fieldsOf(frame, "init");
  if (!fields) return undefined;
  const [mechanism, rest] = splitVariable(fields);
  return { mechanism: mechanism.toString("latin1"), response: splitVariable(rest)[0] };
}

export function isAccepted(frame: Buffer): boolean {
  const fields = fieldsOf(frame, "outcome");
  return fields?.[0] === UBYTE && fields[1] === OUTCOME.ok;
}
