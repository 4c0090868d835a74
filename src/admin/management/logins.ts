/** Who a request logs in as. RabbitMQ sees the proxy's address, so it cannot apply `loopbackUsers` itself. */

import type { IncomingHttpHeaders } from "node:http";
import type { Management } from "../../fleet/rabbit/management.ts";
import type { Caller } from "./caller.ts";
import type { Target } from "./target.ts";

const BASIC = /^\s*basic\s+(.*)$/i;

/** `/login` and `/api/login` take the name in the body, and answer with a cookie or a token. */
export function isLoginForm(method: string, { segments }: Target): boolean {
  return method === "POST" && segments.at(-1) === "login" && segments.length <= 2;
}

/** Every name that RabbitMQ could read in it: in the header, in `?auth=` as its UI's downloads use, or in a form. */
export function namesIn(headers: IncomingHttpHeaders, { query }: Target, form: Buffer | undefined): string[] {
  const basic = BASIC.exec(headers.authorization ?? "")?.[1];
  const pairs = [basic ?? [], query.getAll("auth")].flat();
  const text = form?.toString() ?? "";
  return [
    ...pairs.map((pair) => Buffer.from(pair, "base64").toString().split(":")[0]!),
    ...new URLSearchParams(text).getAll("username"),
    // Each of them, since JSON parsers differ on which of two equal keys counts.
    ...Array.from(text.matchAll(/"(?:[^"\\]|\\.)*"/g), ([quoted]) => unquote(quoted)).filter(
      (_, at, strings) => strings[at - 1] === "username",
    ),
  ];
}

/** Only the broker can tell whose a token is. It may have been issued on loopback and carried elsewhere. */
export async function tokenOwner(
  headers: IncomingHttpHeaders,
  caller: Caller,
  home: () => Management,
): Promise<string | undefined> {
  if (headers.authorization === undefined || BASIC.test(headers.authorization)) return undefined;
  const management = home();
  const { status, text } = await caller.ask(management, { method: "GET", url: "/api/whoami" });
  if (status >= 500) throw new Error(`the home answered ${status} when asked whose the token is`);
  return status === 200 ? management.parse<{ name: string }>(text).name : undefined;
}

function unquote(quoted: string): string {
  try {
    return JSON.parse(quoted) as string;
  } catch {
    return quoted;
  }
}
