/**
 * A RabbitMQ that this Debian is too old to have, without root. The broker is conda-forge's, which is
 * bytecode and so runs on any processor. Its Erlang comes from a newer Debian.
 */

import { existsSync } from "node:fs";
import { mkdir, mkdtemp, readdir, rename, rm, writeFile } from "node:fs/promises";
import { delimiter, dirname, join, relative } from "node:path";
import { messageOf, UserError } from "../support/errors.ts";
import { run } from "./child.ts";
import { fetchDebianPackages, findProgram, type Progress } from "./debian-packages.ts";
import { cacheDir } from "./folders.ts";

export const RABBIT_4 = "4.2.5";
/** The last release with mirrored queues, which most migrations start from. */
const RABBIT_3 = "3.13.7";
export const RELEASES = [RABBIT_3, RABBIT_4] as const;
export type Release = (typeof RELEASES)[number];

const FETCH_TIMEOUT_MS = 15 * 60_000;
const ERLANG = "usr/lib/erlang";
const ERLANG_SUITE = "trixie";
/** With their dependencies, these are all that the broker and its plugins use. */
const ERLANG_PACKAGES = ["eldap", "inets", "os-mon", "syntax-tools", "tools", "xmerl"].map(
  (name) => `erlang-${name}`,
);

/** Resolves to the folder of the broker's scripts, and a PATH that finds its Erlang. */
export async function obtainRelease(
  release: Release,
  progress: Progress = (line) => console.error(line),
): Promise<{ scripts: string; env: { PATH: string } }> {
  const broker = await fetchBroker(release, progress);
  const { root } = await fetchDebianPackages(ERLANG_PACKAGES, {
    progress,
    suite: ERLANG_SUITE,
    prepare: useOwnLoader,
  });
  return {
    scripts: join(broker, "sbin"),
    env: { PATH: [join(root, ERLANG, "bin"), process.env["PATH"]].join(delimiter) },
  };
}

async function fetchBroker(release: Release, progress: Progress): Promise<string> {
  const folder = join(cacheDir(), `rabbitmq-${release}`);
  if (existsSync(folder)) return folder;
  const micromamba = findProgram("micromamba");
  if (!micromamba) throw new UserError(`RabbitMQ ${release} is fetched with micromamba, so install that`);
  progress(`Fetching RabbitMQ ${release} into ${cacheDir()}, once and without root`);
  await mkdir(cacheDir(), { recursive: true });
  const work = await mkdtemp(`${folder}.partial-`);
  try {
    const where = ["--root-prefix", work, "--prefix", join(work, "unpacked")];
    const from = ["--override-channels", "--channel", "conda-forge", "--platform", "linux-64"];
    await run([micromamba, "create", "-qy", "--no-deps", ...where, ...from, `rabbitmq-server=${release}`], {
      timeoutMs: FETCH_TIMEOUT_MS,
    });
    await rename(join(work, "unpacked/lib/rabbitmq"), folder);
  } catch (error) {
    // Each process fetches its own copy, and only the first one's rename works.
    if (!existsSync(folder)) throw new UserError(`cannot fetch RabbitMQ ${release}: ${messageOf(error)}`);
  } finally {
    await rm(work, { recursive: true, force: true });
  }
  return folder;
}

/**
 * Replaces each of Erlang's programs with a script that runs it on the C library that came with it. An
 * LD_LIBRARY_PATH would not do: it would also reach the machine's own programs, which the broker runs too.
 */
async function useOwnLoader(root: string): Promise<void> {
  const libraries = await entry(join(root, "usr/lib"), /-linux-gnu/);
  const loader = await entry(libraries, /^ld-linux/);
  const erts = join(await entry(join(root, ERLANG), /^erts-/), "bin");
  const monitors = join(await entry(join(root, ERLANG, "lib"), /^os_mon-/), "priv/bin");
  const script = (file: string, body: (from: (path: string) => string) => string): Promise<void> => {
    const from = (path: string): string => `"$here/${relative(dirname(file), path)}"`;
    const text = `#!/bin/sh\nself=$(readlink -f "$0")\nhere=\${self%/*}\n${body(from)}\n`;
    return writeFile(file, text, { mode: 0o755 });
  };

  const programs = ["beam.smp", "epmd", "erl_child_setup", "erlexec", "inet_gethost"].map((name) =>
    join(erts, name),
  );
  for (const program of [...programs, join(monitors, "cpu_sup"), join(monitors, "memsup")]) {
    await rename(program, `${program}.real`);
    await script(
      program,
      (from) => `exec ${from(loader)} --library-path ${from(libraries)} "$self.real" "$@"`,
    );
  }
  for (const launcher of [join(erts, "erl"), join(root, ERLANG, "bin/erl")]) {
    await script(launcher, (from) =>
      [
        // The broker starts an emulator just to have it start epmd, which runs by then.
        'case "$*" in *epmd-starter*) exit ;; esac',
        `export EMU=beam PROGNAME=erl ROOTDIR="$(readlink -f ${from(join(root, ERLANG))})"`,
        `export BINDIR="$(readlink -f ${from(erts)})"`,
        'exec "$BINDIR/erlexec" "$@"',
      ].join("\n"),
    );
  }
}

async function entry(folder: string, pattern: RegExp): Promise<string> {
  const name = (await readdir(folder)).find((each) => pattern.test(each));
  if (!name) throw new Error(`${folder} has nothing named like ${pattern.source}`);
  return join(folder, name);
}
