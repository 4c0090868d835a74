import { existsSync } from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { delimiter, dirname, join } from "node:path";
import { UserError } from "../support/errors.ts";
import { fetchDebianPackages, findProgram, type Progress } from "./debian-packages.ts";
import { obtainRelease, type Release, RELEASES } from "./rabbit4-install.ts";

/** The real scripts. Those that Linux packages put on the PATH insist on the system's own user and folders. */
const SCRIPTS = "usr/lib/rabbitmq/bin";
const ERLANG = "usr/lib/erlang";

export interface RabbitInstall {
  /** The folder of `rabbitmq-server` and `rabbitmqctl`. */
  readonly scripts: string;
  /** Finds `erl` and `epmd`. */
  readonly env: Readonly<Record<string, string>>;
}

/** `system` is the machine's RabbitMQ, or else the distribution's packages. */
export type RabbitVersion = "system" | Release;

/** What a broker runs unless it is given a version of its own. */
export function defaultRabbitVersion(): RabbitVersion {
  const wanted = process.env["WARREN_RABBITMQ"] || "system";
  const versions = ["system", ...RELEASES] as const;
  const version = versions.find((each) => each === wanted);
  if (version) return version;
  throw new UserError(`WARREN_RABBITMQ must be one of ${versions.join(", ")}, not "${wanted}"`);
}

/** Fetches what is missing, on first use. */
export async function obtainRabbit(
  progress?: Progress,
  version: RabbitVersion = defaultRabbitVersion(),
): Promise<RabbitInstall> {
  if (version !== "system") return obtainRelease(version, progress);
  const installed = findProgram("rabbitmq-server", `/${SCRIPTS}`) ?? findProgram("rabbitmq-server");
  if (installed) return { scripts: dirname(installed), env: { PATH: process.env["PATH"] ?? "" } };

  const { root, env } = await fetchDebianPackages(["rabbitmq-server"], { progress, prepare: relocateErlang });
  const erlang = join(root, ERLANG);
  return {
    scripts: join(root, SCRIPTS),
    env: existsSync(join(erlang, "bin/erl"))
      ? { ...env, PATH: join(erlang, "bin") + delimiter + env.PATH }
      : // The machine has Erlang itself, and only the libraries it lacked were fetched.
        { ...env, ERL_LIBS: join(erlang, "lib") },
  };
}

async function relocateErlang(root: string): Promise<void> {
  const launcher = join(root, ERLANG, "bin/erl");
  if (!existsSync(launcher)) return;
  const script = await readFile(launcher, "utf8");
  const relative = 'ROOTDIR="$(dirname "$(dirname "$(readlink -f "$0")")")"';
  await writeFile(
    launcher,
    script.replace(/^BINDIR=/m, (line) => `${relative}\n${line}`),
  );
  // The broker runs the launcher beside the binaries to find its peers, and to start epmd, which runs by then.
  const [, erts] = /^BINDIR=.*\/(erts-[\d.]+)\/bin/m.exec(script) ?? [];
  await writeFile(
    join(root, ERLANG, `${erts}/bin/erl`),
    `#!/bin/sh\ncase "$*" in *epmd-starter*) exit ;; esac\nexec "$(dirname "$0")/../../bin/erl" "$@"\n`,
  );
}
