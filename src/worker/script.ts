/** The script that a command hands to an interpreter, as in `python3 ship.py`. */

import { basename } from "node:path";

interface Interpreter {
  readonly name: RegExp;
  /** Options that take no value, and leave the next word to be the script. */
  readonly plainOption: RegExp;
  /** Only such a word is surely a file: Node also finds `ship.js` by the name `ship`. */
  readonly file: RegExp;
  readonly isShell?: boolean;
}

const INTERPRETERS: readonly Interpreter[] = [
  {
    name: /^(ba|da|a|k|mk|z)?sh$/,
    plainOption: /^([-+][aeEflnuvx]+|--(norc|noprofile|posix|login)?)$/,
    file: /./,
    isShell: true,
  },
  { name: /^(python|pypy)[\d.]*$/, plainOption: /^-[bBEIOqsSu]+$/, file: /./ },
  {
    name: /^(node|nodejs|tsx)$/,
    plainOption: /^--([\w-]+=.*|no-[\w-]+|enable-source-maps)$/,
    file: /\.[cm]?[jt]s$/,
  },
  { name: /^(ruby|perl|lua)[\d.]*$/, plainOption: /^-[wWT]$/, file: /./ },
  { name: /^php[\d.]*$/, plainOption: /^-[fnq]$/, file: /./ },
  { name: /^java$/, plainOption: /^-(jar|[DX].+)$/, file: /\.(jar|java)$/ },
];

/** They run the rest of their command here. `docker run` or `ssh` would look for the script elsewhere. */
const WRAPPERS = /^(env|exec|nice|ionice|nohup|stdbuf|timeout)$/;
/** A wrapper's variables, numbers and options, but for those of `env` that change the folder. */
const WRAPPER_ARGUMENT = /^(\w+=.*|[\d.]+[smhd]?|-(?!C|-chdir).*)$/;
const PLAIN_WORDS = /^[\w./+= -]+$/;

export interface Script {
  readonly path: string;
  readonly interpreter: string;
  readonly isShell: boolean;
}

export function isShell(program: string): boolean {
  return interpreterOf(program)?.isShell === true;
}

/** What a wrapper or a simple `sh -c` runs in the end. */
export function innerCommand(command: readonly string[]): readonly string[] {
  const [program = "", ...rest] = command;
  if (WRAPPERS.test(basename(program))) {
    const start = rest.findIndex((word) => !WRAPPER_ARGUMENT.test(word));
    return start < 0 ? command : innerCommand(rest.slice(start));
  }
  const [option = "", line = ""] = rest;
  const isSimple = isShell(program) && /^-[eux]*c$/.test(option) && PLAIN_WORDS.test(line);
  return isSimple ? innerCommand(line.trim().split(/ +/)) : command;
}

/** Nothing, unless it is certain: a wrong guess would refuse a command that works. */
export function scriptOf([interpreter = "", ...words]: readonly string[]): Script | undefined {
  const known = interpreterOf(interpreter);
  if (!known) return undefined;
  for (let at = 0; at < words.length; at++) {
    const word = words[at]!;
    if (known.isShell && /^[-+][aeEux]*o$/.test(word)) at++;
    else if (!known.plainOption.test(word)) {
      const isFile = !/^[-+]/.test(word) && known.file.test(word);
      return isFile ? { path: word, interpreter, isShell: known.isShell === true } : undefined;
    }
  }
  return undefined;
}

function interpreterOf(program: string): Interpreter | undefined {
  return INTERPRETERS.find(({ name }) => name.test(basename(program)));
}
