import { createRequire } from "node:module";

/** Loads a package at its first use. Each takes megabytes, and a sidecar may never need it. */
export const load: (name: string) => unknown = createRequire(import.meta.url);
