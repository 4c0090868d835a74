/** What handlers inherit: the worker's environment, without the worker's own settings and passwords. */

import { unescape } from "node:querystring";

/** A shorter password, such as "guest", turns up inside other values by chance. */
const DISTINCTIVE_LENGTH = 8;
const NEVER_SECRET = new Set(["PATH", "HOME", "USER", "LOGNAME", "PWD", "SHELL", "TMPDIR"]);

export interface Inherited {
  readonly env: Record<string, string>;
  /** The names of variables that were left out because they hold a password. */
  readonly withheld: string[];
}

/** Those of the broker and of Redis. They often reach the worker as `--url "$SOME_VARIABLE"`. */
export interface Logins {
  readonly urls: readonly string[];
  readonly passwords: readonly string[];
}

export function inheritEnvironment(own: NodeJS.ProcessEnv, logins: Logins): Inherited {
  const passwords = [...logins.urls.flatMap(passwordsIn), ...logins.passwords];
  const reveals = (value: string): boolean =>
    passwords.some((password) => holds(value, password) || holds(unescape(value), password));
  const env: Record<string, string> = {};
  const withheld: string[] = [];
  for (const [name, value = ""] of Object.entries(own)) {
    if (name.startsWith("WARREN_")) continue;
    if (!NEVER_SECRET.has(name) && reveals(value)) withheld.push(name);
    else env[name] = value;
  }
  return { env, withheld };
}

function holds(value: string, password: string): boolean {
  return (
    value === password || value.includes(password.length < DISTINCTIVE_LENGTH ? `:${password}@` : password)
  );
}

/** As written and as meant. */
function passwordsIn(url: string): string[] {
  const password = /\/\/[^:/]*:([^/]+)@/.exec(url)?.[1];
  return password === undefined ? [] : [password, unescape(password)];
}
