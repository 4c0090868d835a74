/** `${VAR}` in config values. It runs after parsing, so a variable's text is never read as YAML. */

export type Environment = Readonly<Record<string, string | undefined>>;
export type Path = readonly PropertyKey[];

const REFERENCE = /\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?/g;
const URL_WITH_LOGIN = /^((?:[a-z]+|\$\{\w+\}):\/\/)(.*)(@[^@]*)$/is;

/** Deeper than any key, and the end of a YAML alias that contains itself. */
const MAX_DEPTH = 8;

export function substitute(
  value: unknown,
  env: Environment,
  refuse: (path: Path, problem: string) => void,
  path: Path = [],
): unknown {
  if (typeof value === "string") return substituteText(value, env, (problem) => refuse(path, problem));
  if (typeof value !== "object" || value === null || path.length > MAX_DEPTH) return value;
  const inner = (item: unknown, key: PropertyKey): unknown => substitute(item, env, refuse, [...path, key]);
  if (Array.isArray(value)) return value.map(inner);
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, inner(item, key)]));
}

function substituteText(text: string, env: Environment, refuse: (problem: string) => void): string {
  const expand = (part: string, encode: (value: string) => string = (value) => value): string =>
    part.replace(REFERENCE, (match, name: string | undefined) => {
      if (match === "$${") return "${";
      const value = name !== undefined && Object.hasOwn(env, name) ? env[name] : undefined;
      if (name === undefined) refuse("has a ${ that is not ${NAME}; write $${ for those two characters");
      else if (value === undefined) refuse(`uses the environment variable ${name}, which is not set`);
      return encode(value ?? "");
    });

  const [, scheme, login, rest] = URL_WITH_LOGIN.exec(text) ?? [];
  if (scheme === undefined || login === undefined || rest === undefined) return expand(text);
  // A variable in a URL's login is the name or password itself, or both with their colon.
  const encode = login.includes(":")
    ? encodeURIComponent
    : (value: string): string => encodeURIComponent(value).replace("%3A", ":");
  return expand(scheme) + expand(login, encode) + expand(rest);
}
