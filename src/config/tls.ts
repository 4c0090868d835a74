/** The config's `tls` and `nodeTls`. */

import { resolve } from "node:path";
import { z } from "zod";
import { optionsProblem, TAKES, type TlsOptions } from "../certs/options.ts";
import { address, oneOrMore, scalar, section } from "./values.ts";

const PATH = "a path";
const path = z.string(PATH).min(1, PATH);
const text = (takes: string): z.ZodType<string> => scalar(takes, (value) => value || undefined);
const COMMAND = "a shell command, or a list of a program and its arguments";
const HTTPS = "a list, such as [admin, managementListen]";

const renew = section({
  caDir: path.optional().describe("Issue from the built-in CA in this folder."),
  command: z
    .union([z.string(), z.array(z.string())], COMMAND)
    .optional()
    .describe("Issue with this command: a CSR on its input, the chain on its output."),
  url: z.string(TAKES.url).optional().describe("Issue from a proxy's self-service endpoint."),
  token: z.string("a token").optional().describe("For url, while there is no valid certificate."),
  name: text(TAKES.name).optional().describe("The identity. By default the current certificate's."),
  hosts: oneOrMore(TAKES.hosts, (host) => host)
    .optional()
    .describe("The names that clients connect to. By default the current certificate's."),
  lifetime: text(TAKES.lifetime)
    .optional()
    .describe("For caDir. By default the current certificate's, or 30d."),
});

function checkFiles(options: TlsOptions, context: z.RefinementCtx): void {
  const problem = optionsProblem(options);
  if (problem) context.addIssue({ code: "custom", path: problem.path, message: problem.takes });
}

const login = section({
  username: text("a user name"),
  // YAML would read 0123 as 123.
  password: z.string("a password, in quotes if it looks like a number"),
});

export const tls = section({
  listen: address.prefault("127.0.0.1:5671").describe("Where AMQPS clients connect."),
  cert: path.describe("The proxy's certificate, followed by any intermediate CAs."),
  key: path.describe("Its private key. It may be the same file."),
  clientCa: path.optional().describe("If present, a client needs a certificate from one of these CAs."),
  renew: renew.optional().describe("Gets the certificate when there is none, and again before it expires."),
  https: z
    .array(z.enum(["admin", "managementListen"], "admin or managementListen"), HTTPS)
    .optional()
    .describe("Which of admin and managementListen speak HTTPS, with this certificate."),
  logins: z
    .record(z.string(), login, "identities, each with a username and a password")
    .optional()
    .describe("The broker login that each identity gets by SASL EXTERNAL."),
  deny: z
    .array(text("an identity"), "a list of identities, such as [billing], or []")
    .nullish()
    .describe("Identities that may neither connect nor renew."),
  selfService: section({
    listen: address.describe("Where certificates are issued, over HTTPS."),
    caDir: path.describe("The built-in CA that signs them."),
    previousCa: path.optional().describe("During a rotation: CAs whose certificates are renewed too."),
  }).optional(),
}).superRefine((value, context) => {
  checkFiles(value, context);
  for (const key of ["logins", "deny", "selfService"] as const) {
    if (!value[key] || value.clientCa !== undefined) continue;
    context.addIssue({ code: "custom", path: [key], message: "effect only with tls.clientCa" });
  }
});

export const nodeTls = section({
  ca: path.optional().describe("The CAs of the nodes' certificates. By default the public ones."),
  cert: path.optional().describe("The certificate that the proxy shows to nodes."),
  key: path.optional().describe("Its private key."),
  renew: renew.optional(),
}).superRefine(checkFiles);

export type TlsConfig = z.output<typeof tls>;

interface Sections {
  readonly tls?: TlsConfig | undefined;
  readonly nodeTls?: TlsOptions | undefined;
}

/** Paths in a config mean the same from whichever folder the proxy is started. */
export function resolveTlsPaths<Config extends Sections>(config: Config, dir: string): Config {
  const within = <T extends object>(value: T, ...keys: (keyof T)[]): T => {
    const given = keys.filter((key) => value[key] !== undefined);
    return { ...value, ...Object.fromEntries(given.map((key) => [key, resolve(dir, String(value[key]))])) };
  };
  const files = <T extends TlsOptions>(value: T): T => ({
    ...within(value, "cert", "key", "ca"),
    ...(value.renew && { renew: { ...within(value.renew, "caDir"), cwd: resolve(dir) } }),
  });
  const { tls: listener, nodeTls: nodes } = config;
  const selfService = listener?.selfService && within(listener.selfService, "caDir", "previousCa");
  return {
    ...config,
    ...(listener && { tls: { ...files(within(listener, "clientCa")), ...(selfService && { selfService }) } }),
    ...(nodes && { nodeTls: files(nodes) }),
  };
}
