/** Tokens for a first certificate. The CA's folder keeps only their hashes. */

import { createHash, randomBytes } from "node:crypto";
import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { UserError } from "../support/errors.ts";
import { type Authority, createRecord, readRecord } from "./authority.ts";
import { isoTime } from "./certificate.ts";

const grantSchema = z.object({
  name: z.string(),
  hosts: z.array(z.string()),
  /** Of the certificate. */
  lifetimeMs: z.number().positive(),
  /** Of the token. */
  expiresAt: z.iso.datetime(),
});
export type Grant = z.infer<typeof grantSchema>;

const sha256 = (data: string | Uint8Array): string => createHash("sha256").update(data).digest("hex");

function fileOf({ dir }: Authority, token: string, ending: "json" | "used"): string {
  return join(dir, "tokens", `${sha256(token)}.${ending}`);
}

export async function createToken(
  authority: Authority,
  grant: Omit<Grant, "expiresAt">,
  validForMs: number,
): Promise<string> {
  const token = randomBytes(32).toString("hex");
  await createRecord(fileOf(authority, token, "json"), {
    ...grant,
    expiresAt: isoTime(Date.now() + validForMs),
  });
  await removeExpired(join(authority.dir, "tokens"));
  return token;
}

async function removeExpired(folder: string): Promise<void> {
  for (const name of (await readdir(folder)).filter((entry) => entry.endsWith(".json"))) {
    const file = join(folder, name);
    // A record that this version cannot read is not its to remove.
    const record = await readRecord(file).catch(() => undefined);
    if (!(Date.parse(String(record?.["expiresAt"])) < Date.now())) continue;
    await rm(file, { force: true });
    await rm(file.replace(/json$/, "used"), { force: true });
  }
}

/** What the token is for, or nothing if this CA never made it. It may have expired. */
export async function findGrant(authority: Authority, token: string): Promise<Grant | undefined> {
  const file = fileOf(authority, token, "json");
  const record = await readRecord(file);
  if (!record) return undefined;
  const { data } = grantSchema.safeParse(record);
  if (!data) throw new UserError(`${file} is damaged`);
  return data;
}

/** A token serves one key. That key may ask again, since the first answer may have been lost. */
export async function claimToken(
  authority: Authority,
  token: string,
  publicKey: Uint8Array,
): Promise<boolean> {
  const file = fileOf(authority, token, "used");
  const key = sha256(publicKey);
  return (await createRecord(file, { key })) || (await readRecord(file))?.["key"] === key;
}
