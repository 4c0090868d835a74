/** What a write through `managementListen` was about. Pure. */

import { itemKey, type Kind, type Snapshot } from "../definitions/definitions.ts";

export interface Write {
  readonly kinds: readonly Kind[];
  /** The names in its path. With none, it may concern anything of its kinds. */
  readonly names: readonly string[];
  /** The home's definitions, before it and after. */
  readonly was: Snapshot;
  readonly is: Snapshot;
  /** These have only what is in the write's scope, and not whole lists. */
  readonly isScoped: boolean;
}

/** The user whom a user's or a permission's key is about. */
export function userIn(kind: Kind, key: string): string {
  return (JSON.parse(key) as string[])[kind === "users" ? 0 : 1]!;
}

export function isNamed({ names, isScoped }: Write, kind: Kind, key: string): boolean {
  if (isScoped) return names.length === 1 ? userIn(kind, key) === names[0] : key === itemKey(...names);
  const parts = JSON.parse(key) as string[];
  return names.every((name) => parts.includes(name));
}
