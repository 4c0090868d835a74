import { homedir } from "node:os";
import { join } from "node:path";

/** For what can be fetched again. */
export function cacheDir(): string {
  return join(process.env["XDG_CACHE_HOME"] || join(homedir(), ".cache"), "warren");
}

/** For what is kept between runs. */
export function dataDir(): string {
  return join(process.env["XDG_DATA_HOME"] || join(homedir(), ".local", "share"), "warren");
}
