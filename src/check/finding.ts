import { abridge } from "../support/text.ts";

const MAX_DETAILS = 10;

/** A warning or a problem says what is wrong, and then, after a colon, how to mend it. */
export interface Finding {
  /** "config", or "node NAME". */
  readonly subject: string;
  readonly level: "ok" | "warning" | "problem";
  readonly message: string;
  readonly details?: readonly string[];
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
}
