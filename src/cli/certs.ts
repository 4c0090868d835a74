import { type Command, InvalidArgumentError, Option } from "commander";
import { isHost, isName, parseLifetimeMs, TAKES } from "../certs/options.ts";
import { parseDurationMs } from "../support/units.ts";
import { example } from "./options.ts";

export const DEFAULT_CA_DIR = "ca";
const MAX_TOKEN_MS = 86_400_000;

const actions = (): Promise<typeof import("./certs-run.ts")> => import("./certs-run.ts");

export interface InitOptions {
  readonly caDir: string;
  readonly name?: string;
  readonly lifetime?: string;
}

export interface IssueOptions {
  readonly cert?: string;
  readonly key?: string;
  readonly host?: string[];
  readonly lifetime?: string;
  readonly caDir?: string;
  readonly command?: string;
  readonly url?: string;
  readonly ca?: string;
  readonly token?: string;
  readonly force?: boolean;
}

export interface TokenOptions {
  readonly caDir: string;
  readonly host?: string[];
  readonly lifetime?: string;
  readonly validFor: number;
}

function checked(isValid: (text: string) => unknown, takes: string): (text: string) => string {
  return (text) => {
    if (!isValid(text)) throw new InvalidArgumentError(`It takes ${takes}.`);
    return text;
  };
}

const name = checked(isName, TAKES.name);
const lifetime = checked(parseLifetimeMs, TAKES.lifetime);

function hostOption(): Option {
  const host = checked(isHost, TAKES.hosts);
  return new Option("--host <names>", "makes it a server's, for these DNS names or IP addresses").argParser(
    (text, earlier: string[] | undefined) => [
      ...(earlier ?? []),
      ...text.split(",").map((part) => host(part.trim())),
    ],
  );
}

function tokenDuration(text: string): number {
  const durationMs = parseDurationMs(text) ?? 0;
  if (durationMs > 0 && durationMs <= MAX_TOKEN_MS) return durationMs;
  throw new InvalidArgumentError("It takes a duration of at most 24h, such as 10m.");
}

function withIssuer(command: Command): Command {
  return command
    .addOption(
      new Option("--ca-dir <folder>", `issue from this CA (default: "${DEFAULT_CA_DIR}")`).conflicts([
        "url",
        "command",
      ]),
    )
    .addOption(
      new Option("--command <command>", "issue with a shell command: CSR in, chain out").conflicts("url"),
    )
    .option("--url <url>", "issue from a proxy's self-service endpoint")
    .option("--ca <file>", "the CAs that verify --url")
    .addOption(
      new Option("--token <token>", "for --url, without a valid certificate").env("WARREN_CERT_TOKEN"),
    );
}

export function addCerts(program: Command): void {
  const certs = program
    .command("certs")
    .summary("make, renew and inspect certificates")
    .addHelpText(
      "after",
      example(
        "warren certs init",
        "warren certs issue server --host localhost",
        "warren certs issue billing",
      ),
    );

  certs
    .command("init")
    .description("Create a CA. An existing one is never overwritten.")
    .option("--ca-dir <folder>", "where it is kept", DEFAULT_CA_DIR)
    .option("--name <name>", "its common name", name)
    .option("--lifetime <duration>", "how long it is valid (default: 3650d)", lifetime)
    .addHelpText("after", example("warren certs init --ca-dir /etc/warren/ca"))
    .action(async (options: InitOptions) => (await actions()).init(options));

  withIssuer(
    certs
      .command("issue")
      .description("Get a first certificate. Its key is made here and never leaves this machine.")
      .argument("<name>", "the identity", name)
      .option("--cert <file>", "where the certificate goes (default: NAME.pem)")
      .option("--key <file>", "where the key goes, or is already (default: beside it, as .key)")
      .addOption(hostOption())
      .option("--lifetime <duration>", "for --ca-dir (default: 30d)", lifetime)
      .option("--force", "replace a certificate that exists"),
  )
    .addHelpText(
      "after",
      example(
        "warren certs issue server --host proxy.example.com,10.0.0.5",
        "warren certs issue billing --url https://proxy:5673 --ca ca.pem --token TOKEN",
      ),
    )
    .action(async (identity: string, options: IssueOptions) => (await actions()).issue(identity, options));

  withIssuer(
    certs
      .command("renew")
      .description("Renew a certificate if it is due, so it is safe to run from cron.")
      .argument("<file>", "the certificate")
      .option("--key <file>", "its key (default: in the file, or beside it as .key)")
      .option("--lifetime <duration>", "for --ca-dir (default: as before)", lifetime)
      .option("--force", "renew it even if it is not due"),
  )
    .addHelpText("after", example("warren certs renew billing.pem --url https://proxy:5673 --ca ca.pem"))
    .action(async (file: string, options: IssueOptions) => (await actions()).renew(file, options));

  certs
    .command("token")
    .description("Print a token that gets one identity its first certificate from the self-service endpoint.")
    .argument("<name>", "the identity", name)
    .option("--ca-dir <folder>", "the endpoint's CA", DEFAULT_CA_DIR)
    .addOption(hostOption())
    .option("--lifetime <duration>", "of the certificate (default: 30d)", lifetime)
    .addOption(
      new Option("--valid-for <duration>", "of the token").argParser(tokenDuration).default(600_000, "10m"),
    )
    .addHelpText("after", example("warren certs token billing --lifetime 24h"))
    .action(async (identity: string, options: TokenOptions) => (await actions()).token(identity, options));

  certs
    .command("inspect")
    .description("Show the certificates in a file. Exits with 1 if one is not valid now.")
    .argument("<file>", "a PEM file")
    .option("--json", "print JSON")
    .addHelpText("after", example("warren certs inspect billing.pem"))
    .action(async (file: string, { json }: { json?: boolean }) => (await actions()).inspect(file, json));
}
