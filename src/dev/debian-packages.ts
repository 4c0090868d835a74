/** Unpacks Debian or Ubuntu packages into the cache folder. It needs no root and changes nothing else. */

import { createHash } from "node:crypto";
import { accessSync, constants, existsSync, statSync } from "node:fs";
import { mkdir, mkdtemp, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { delimiter, dirname, join } from "node:path";
import { messageOf, UserError } from "../support/errors.ts";
import { run } from "./child.ts";
import { cacheDir } from "./folders.ts";

const APT_TIMEOUT_MS = 15 * 60_000;
const ABANDONED_AFTER_MS = 4 * APT_TIMEOUT_MS;
const DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SEARCH_PATH = [process.env["PATH"], "/usr/sbin", "/sbin"].filter(Boolean).join(delimiter);

export type Progress = (line: string) => void;

export interface FetchOptions {
  /** Standard error by default. */
  readonly progress?: Progress | undefined;
  /** Mends the unpacked files once, before anyone sees them. The folder is renamed afterwards. */
  readonly prepare?: (root: string) => Promise<void>;
  /**
   * Another release of Debian, such as `trixie`, from the machine's own mirror. Every dependency is fetched
   * too, down to the C library, so its programs must be run through the loader that comes with them.
   */
  readonly suite?: string;
}

export interface Unpacked {
  /** Stands for `/`. It holds only the packages that this machine lacks. */
  readonly root: string;
  /** Finds the unpacked programs, libraries and Python modules first, then the machine's own. */
  readonly env: { readonly PATH: string; readonly LD_LIBRARY_PATH: string; readonly PYTHONPATH: string };
}

export interface Program {
  readonly path: string;
  /** To be added to the program's environment. */
  readonly env: Readonly<Record<string, string>>;
}

export function findProgram(name: string, searchPath: string = SEARCH_PATH): string | undefined {
  return searchPath
    .split(delimiter)
    .map((folder) => join(folder, name))
    .find((file) => {
      try {
        accessSync(file, constants.X_OK);
        return true;
      } catch {
        return false;
      }
    });
}

/** The installed program of that name, or else the one in these packages. */
export async function obtainProgram(
  name: string,
  packages: readonly string[],
  options?: FetchOptions,
): Promise<Program> {
  const installed = findProgram(name);
  if (installed) return { path: installed, env: {} };
  const { env } = await fetchDebianPackages(packages, options);
  const path = findProgram(name, env.PATH);
  if (!path) throw new Error(`the packages ${packages.join(", ")} have no program named ${name}`);
  return { path, env };
}

const fetches = new Map<string, Promise<Unpacked>>();

export function fetchDebianPackages(
  packages: readonly string[],
  options: FetchOptions = {},
): Promise<Unpacked> {
  const key = `${packages.join("+")} ${options.suite}`;
  let fetch = fetches.get(key);
  if (!fetch) {
    fetch = fetchOnce(packages, options);
    fetches.set(key, fetch);
    fetch.catch(() => fetches.delete(key));
  }
  return fetch;
}

async function fetchOnce(packages: readonly string[], options: FetchOptions): Promise<Unpacked> {
  const names = packages.join(" ");
  if (!existsSync("/etc/debian_version")) {
    throw new UserError(`${names} is not installed. Install it with: ${installCommand(packages)}`);
  }
  // One home folder may serve several machines, or outlive a release of the distribution.
  const release = createHash("sha256").update(await readFile("/etc/os-release"));
  const suite = options.suite ?? release.digest("hex").slice(0, 8);
  const root = join(cacheDir(), `${packages.join("+")}-${process.arch}-${suite}`);
  if (!existsSync(root)) {
    await unpack(packages, root, options).catch((error: unknown) => {
      // Each process unpacks its own copy and renames it into place, so only the first one's rename works.
      if (existsSync(root)) return;
      throw new UserError(
        `cannot fetch ${names}: ${messageOf(error)}. Install it with: sudo apt-get install ${names}`,
      );
    });
  }
  return { root, env: await environment(root) };
}

async function unpack(packages: readonly string[], root: string, options: FetchOptions): Promise<void> {
  const { progress = (line) => console.error(line), prepare, suite } = options;
  progress(`Fetching ${packages.join(", ")} into ${dirname(root)}, once and without root`);
  await mkdir(dirname(root), { recursive: true });
  await removeAbandoned(dirname(root));
  const work = await mkdtemp(`${root}.partial-`);
  try {
    for (const folder of ["lists/partial", "archives/partial", "root"]) {
      await mkdir(join(work, folder), { recursive: true });
    }
    await writeFile(join(work, "apt.conf"), aptConfig(work) + (suite ? await otherSuite(work, suite) : ""));
    const apt = (...args: string[]): Promise<string> =>
      run(["apt-get", "-c", join(work, "apt.conf"), "-q", "-y", ...args], {
        env: { ...process.env, LC_ALL: "C" },
        timeoutMs: APT_TIMEOUT_MS,
        onLine: (line) => /^(Get:|Err:|Need to get|Fetched)/.test(line) && progress(`  ${line}`),
      });
    // The machine's own lists may be missing, or name versions that the mirror has dropped.
    // One broken source fails the update, though the others may have all that is needed.
    await apt("update").catch((error: unknown) => progress(`  ${messageOf(error)}`));
    await apt("install", "--download-only", "--no-install-recommends", ...packages);

    const archives = (await readdir(join(work, "archives"))).filter((file) => file.endsWith(".deb"));
    progress(`  Unpacking ${archives.length} packages`);
    for (const file of archives)
      await run(["dpkg-deb", "-x", join(work, "archives", file), join(work, "root")]);
    await prepare?.(join(work, "root"));
    await rename(join(work, "root"), root);
  } finally {
    await rm(work, { recursive: true, force: true });
  }
}

/** What a fetch leaves when its process is killed. */
async function removeAbandoned(cache: string): Promise<void> {
  for (const name of (await readdir(cache)).filter((entry) => entry.includes(".partial-"))) {
    const stats = statSync(join(cache, name), { throwIfNoEntry: false });
    if (stats && Date.now() - stats.mtimeMs > ABANDONED_AFTER_MS) {
      await rm(join(cache, name), { recursive: true, force: true });
    }
  }
}

/** The machine's sources, keys and proxy, with none of its state, locks or hooks. */
function aptConfig(work: string): string {
  return `
    Dir::State::Lists "${work}/lists";
    Dir::Cache "${work}";
    Dir::Cache::Archives "${work}/archives";
    Debug::NoLocking "true";
    Acquire::Languages "none";
    Acquire::Retries "3";
    #clear APT::Update::Pre-Invoke;
    #clear APT::Update::Post-Invoke;
    #clear APT::Update::Post-Invoke-Success;
  `.replace(/^ +/gm, "");
}

/** Points apt at that release alone, as if nothing were installed. */
async function otherSuite(work: string, suite: string): Promise<string> {
  const indexes = await run(["apt-get", "--print-uris", "update"]);
  const [, mirror] = /^'(\S+\/debian)\/dists\//m.exec(indexes) ?? [];
  if (!mirror) throw new Error(`none of apt's sources is a mirror of Debian, which has ${suite}`);
  await writeFile(join(work, "sources.list"), `deb [signed-by=${DEBIAN_KEYS}] ${mirror} ${suite} main\n`);
  await writeFile(join(work, "status"), "");
  return `
    Dir::Etc::SourceList "${work}/sources.list";
    Dir::Etc::SourceParts "/dev/null";
    Dir::State::Status "${work}/status";
  `.replace(/^ +/gm, "");
}

async function environment(root: string): Promise<Unpacked["env"]> {
  const inRoot = (...folders: string[]): string[] => folders.map((folder) => join(root, folder));
  const libraries: string[] = [];
  for (const folder of inRoot("usr/lib", "lib").filter((path) => existsSync(path))) {
    const perArchitecture = (await readdir(folder)).filter((name) => name.includes("-linux-"));
    libraries.push(folder, ...perArchitecture.map((name) => join(folder, name)));
  }
  return {
    PATH: [...inRoot("usr/bin", "usr/sbin", "bin", "sbin"), SEARCH_PATH].join(delimiter),
    LD_LIBRARY_PATH: libraries.join(delimiter),
    PYTHONPATH: join(root, "usr/lib/python3/dist-packages"),
  };
}

function installCommand(packages: readonly string[]): string {
  const plain = packages.map((name) => name.replace(/-server$/, "")).join(" ");
  if (process.platform === "darwin") return `brew install ${plain}`;
  if (process.platform === "win32") return "wsl --install (then run Warren inside WSL)";
  if (findProgram("pacman")) return `sudo pacman -S ${plain}`;
  if (findProgram("apk")) return `sudo apk add ${packages.join(" ")}`;
  if (findProgram("zypper")) return `sudo zypper install ${packages.join(" ")}`;
  return `sudo dnf install ${packages.join(" ")}`;
}
