/** Reads a config. Errors name keys and positions and never quote a value, since it may be a secret. */

import { readFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import type * as Yaml from "yaml";
import type { z } from "zod";
import { codeOf, messageOf, UserError } from "../support/errors.ts";
import { load } from "../support/lazy.ts";
import { encodingOf } from "../support/text.ts";
import { type Environment, type Path, substitute } from "./environment.ts";
import { withPasswords } from "./passwords.ts";
import { type Config, configSchema, OPTIONAL_SECTIONS } from "./schema.ts";
import { resolveTlsPaths } from "./tls.ts";

export type { Config, NodeConfig } from "./schema.ts";
export type { NodeAddress } from "./values.ts";

const MAX_PROBLEMS_SHOWN = 5;

const FILE_PROBLEMS: Readonly<Record<string, string>> = {
  ENOENT: "there is no such file",
  EISDIR: "it is a folder, not a file",
  EACCES: "this user may not read it",
  ERR_ENCODING_INVALID_ENCODED_DATA: "it is not UTF-8 text; save it as UTF-8",
};

const YAML_PROBLEMS: Readonly<Record<string, string>> = {
  DUPLICATE_KEY: "a key is given twice",
  TAB_AS_INDENT: "indent with spaces, not tabs",
  MULTIPLE_DOCS: "a second document starts here",
  BAD_INDENT: "the indentation is wrong, or a bracket is not closed",
};
const YAML_ADVICE = "check the indentation, and quote any value that has * ! : # or ${VAR} in it";

export async function loadConfig(file: string, env: Environment = process.env): Promise<Config> {
  return withPasswords(parseConfigFile(file, await readConfigFile(file), env));
}

export async function readConfigFile(file: string): Promise<string> {
  try {
    return decode(await readFile(file));
  } catch (error) {
    throw new UserError(`${file}: ${FILE_PROBLEMS[codeOf(error) ?? ""] ?? messageOf(error)}`);
  }
}

export function parseConfigFile(file: string, text: string, env: Environment = process.env): Config {
  try {
    const config = resolveTlsPaths(parseConfig(parseYaml(text), env), dirname(file));
    const nodes = config.nodes.map((node) =>
      node.passwordFile ? { ...node, passwordFile: resolve(dirname(file), node.passwordFile) } : node,
    );
    return { ...config, nodes };
  } catch (error) {
    throw new UserError(`${file}: ${messageOf(error)}`);
  }
}

/** Takes the file's own shape, such as `{ nodes: [{ name, url }], health: { downAfter: "2s" } }`. */
export function parseConfig(input: unknown, env: Environment = process.env): Config {
  const problems: string[] = [];
  const substituted = substitute(input, env, (path, problem) => problems.push(`${keyName(path)} ${problem}`));
  if (problems.length > 0) throw refusal(problems);

  const result = configSchema.safeParse(substituted, { reportInput: true });
  if (!result.success) throw refusal(result.error.issues.map(describe));
  return result.data;
}

/** YAML allows UTF-16, which is what Windows PowerShell writes. A wrong guess would garble a password. */
function decode(bytes: Buffer): string {
  return new TextDecoder(encodingOf(bytes), { fatal: true }).decode(bytes);
}

function parseYaml(text: string): unknown {
  const { parseDocument } = load("yaml") as typeof Yaml;
  const document = parseDocument(text.replace(/\r\n?/g, "\n"), { merge: true, logLevel: "error" });
  const [problem] = [...document.errors, ...document.warnings];
  if (problem) {
    const pasted = text.includes("\u00a0")
      ? "; the file has no-break spaces, which YAML does not take as spaces"
      : "";
    const advice = (YAML_PROBLEMS[problem.code] ?? YAML_ADVICE) + pasted;
    throw new UserError(`line ${problem.linePos?.[0].line} is not valid YAML: ${advice}`);
  }
  try {
    return withoutEmptySections(document.toJS() ?? {});
  } catch {
    throw new UserError("a YAML alias cannot be resolved: quote any value that starts with *");
  }
}

/** A section whose lines are all commented out means its defaults. An empty token or user list does not. */
function withoutEmptySections(config: Record<string, unknown>): unknown {
  for (const key of OPTIONAL_SECTIONS) if (config[key] === null) delete config[key];
  return config;
}

function describe(issue: z.core.$ZodIssue): string {
  if (issue.code === "unrecognized_keys") {
    // Broken quoting can make a key of a piece of a URL.
    const keys = issue.keys.map((key) =>
      keyName([...issue.path, /^[\w.-]{1,40}$/.test(key) ? key : "<text>"]),
    );
    return `unknown key ${keys.join(", ")}: ${keyName(issue.path)} takes ${issue.message}`;
  }
  const missing = issue.code !== "custom" && issue.input === undefined;
  return `${keyName(issue.path)} ${missing ? "is missing: it takes" : "takes"} ${issue.message}`;
}

function keyName(path: Path): string {
  const parts = path.map((key) => (typeof key === "number" ? `[${key}]` : `.${String(key)}`));
  return parts.join("").replace(/^\./, "") || "the config";
}

function refusal(problems: readonly string[]): UserError {
  const shown = problems.slice(0, MAX_PROBLEMS_SHOWN);
  if (problems.length > shown.length) shown.push(`and ${problems.length - shown.length} more`);
  return new UserError(shown.join("; "));
}
