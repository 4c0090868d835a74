/** Small files that hold keys and certificates: bounded reads, and writes that no reader sees half done. */

import { randomBytes } from "node:crypto";
import { constants } from "node:fs";
import { chmod, chown, link, mkdir, open, rename, rm, stat } from "node:fs/promises";
import { dirname } from "node:path";
import { codeOf, messageOf, UserError } from "../support/errors.ts";
import { encodingOf } from "../support/text.ts";
import { MiB } from "../support/units.ts";
import { derToPem, isDer } from "./der.ts";

export const PRIVATE = 0o600;
export const PUBLIC = 0o644;

/** Four times the bundle of every public CA. */
export const MAX_PEM_BYTES = MiB;

const PROBLEMS: Readonly<Record<string, string>> = {
  EACCES: "permission denied",
  EROFS: "the file system is read-only",
  ENOTDIR: "a part of its path is not a folder",
  ENOSPC: "the disk is full",
};

export class MissingFile extends UserError {}

function problemOf(error: unknown): string {
  return PROBLEMS[codeOf(error) ?? ""] ?? messageOf(error);
}

/** Resolves to PEM, whichever form the file is in, or to `undefined` if there is no such file. */
export async function readIfPresent(file: string): Promise<string | undefined> {
  // The error would otherwise print a private key.
  if (file.includes("-----BEGIN")) throw new UserError("give the path of a PEM file, not its text");
  try {
    // Opening a pipe would otherwise wait for a writer.
    const handle = await open(file, constants.O_RDONLY | constants.O_NONBLOCK);
    try {
      const stats = await handle.stat();
      if (!stats.isFile()) throw new Error("it is not a file");
      if (stats.size > MAX_PEM_BYTES) throw new Error("it is larger than 1 MiB");
      const bytes = await handle.readFile();
      return isDer(bytes) ? derToPem(bytes) : new TextDecoder(encodingOf(bytes)).decode(bytes);
    } finally {
      await handle.close();
    }
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    throw new UserError(`${file}: ${problemOf(error)}`);
  }
}

export async function readText(file: string): Promise<string> {
  const text = await readIfPresent(file);
  if (text === undefined) throw new MissingFile(`${file}: there is no such file`);
  return text;
}

/** Keeps the file's owner and mode, or a renewal from root's cron would lock the application out. */
export async function replaceFile(file: string, text: string, mode: number): Promise<void> {
  await publish(file, text, mode, async (draft) => {
    const old = await stat(file).catch(() => undefined);
    if (old) {
      // Only root may give a file away, and then the group that could read it is not known to be the same.
      const isSameOwner = await chown(draft, old.uid, old.gid).then(
        () => true,
        () => false,
      );
      const wouldExposeKey = mode === PRIVATE && (old.mode & 0o007) !== 0;
      if (isSameOwner && !wouldExposeKey) await chmod(draft, old.mode & 0o666);
    }
    await rename(draft, file);
  });
}

/** False if the file exists, which is then left as it is. Of several processes that try, one wins. */
export async function createFile(file: string, text: string, mode: number): Promise<boolean> {
  let created = true;
  await publish(file, text, mode, (draft) =>
    link(draft, file).catch((error: unknown) => {
      if (codeOf(error) !== "EEXIST") throw error;
      created = false;
    }),
  );
  return created;
}

async function publish(
  file: string,
  text: string,
  mode: number,
  place: (draft: string, file: string) => Promise<void>,
): Promise<void> {
  const draft = `${file}.${randomBytes(6).toString("hex")}.tmp`;
  try {
    await mkdir(dirname(file), { recursive: true });
    const handle = await open(draft, "wx", mode);
    try {
      await handle.writeFile(text);
      await handle.sync();
    } finally {
      await handle.close();
    }
    await place(draft, file);
  } catch (error) {
    throw new UserError(`cannot write ${file}: ${problemOf(error)}`);
  } finally {
    await rm(draft, { force: true }).catch(() => {});
  }
}
