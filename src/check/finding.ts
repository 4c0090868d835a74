import { abridge } from "../support/text.ts";

const MAX_DETAILS = 10;
/** A dry run is read to the end, so it lists far more than other findings do. */
export const MAX_LISTED = 1000;

/** A warning or a problem says what is wrong, and then, after a colon, how to mend it. */
export interface Finding {
  /** "verdict", "config", "clients", or "node NAME". */
  readonly subject: string;
  /** Undefined for what bears on them all. */
  readonly vhost?: string | undefined;
  readonly level: "ok" | "warning" | "problem";
  readonly message: string;
  readonly details?: readonly string[];
}

/** Something to say of one thing. Things of one vhost with the same message are listed under it. */
export interface Note extends Pick<Finding, "level" | "message" | "vhost"> {
  readonly detail?: string;
}

/** The findings about one subject. */
export class Report {
  readonly findings: Finding[] = [];
  private readonly subject: string;

  constructor(subject: string) {
    this.subject = subject;
  }

  add(level: Finding["level"], message: string, details: readonly string[] = [], most = MAX_DETAILS): void {
    const more = details.length > 0 && { details: abridge(details, most) };
    this.findings.push({ subject: this.subject, level, message, ...more });
  }

  addNotes(notes: Iterable<Note>): void {
    const groups = new Map<string, Note[]>();
    for (const note of notes) {
      const text = (note.vhost === undefined ? "" : `vhost ${JSON.stringify(note.vhost)}: `) + note.message;
      (groups.get(text) ?? groups.set(text, []).get(text)!).push(note);
    }
    const vhostIn = ([, [first]]: [string, Note[]]): string => first!.vhost ?? "";
    for (const [message, alike] of [...groups].sort((a, b) => vhostIn(a).localeCompare(vhostIn(b)))) {
      const { level, vhost } = alike[0]!;
      const details = abridge(
        alike.flatMap(({ detail }) => detail ?? []),
        MAX_LISTED,
      );
      this.findings.push({
        subject: this.subject,
        level,
        message,
        vhost,
        ...(details.length > 0 && { details }),
      });
    }
  }
}

/** One for each vhost that the findings name. */
export function verdictsOf(findings: readonly Finding[]): Finding[] {
  const vhosts = new Set(findings.flatMap(({ vhost }) => vhost ?? []));
  return [...vhosts].sort().map((vhost) => {
    const problems = findings.filter((each) => each.level === "problem" && (each.vhost ?? vhost) === vhost);
    const warnings = findings.filter((each) => each.level === "warning" && each.vhost === vhost);
    const [level, verdict] =
      problems.length > 0
        ? (["problem", `blocked by ${countOf(problems.length, "problem")}`] as const)
        : warnings.length > 0
          ? (["warning", `ready, with ${countOf(warnings.length, "warning")} to read first`] as const)
          : (["ok", "ready"] as const);
    return { subject: "verdict", level, vhost, message: `vhost ${JSON.stringify(vhost)}: ${verdict}` };
  });
}

export function countOf(total: number, noun: string): string {
  return `${total || "no"} ${noun}${total === 1 ? "" : "s"}`;
}
