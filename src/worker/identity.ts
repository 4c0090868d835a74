import { spawnSync } from "node:child_process";
import { UserError } from "../support/errors.ts";

/** Whom handlers run as. A uid never goes without a gid, which would leave them in root's group. */
export interface Identity {
  readonly uid: number;
  readonly gid: number;
  readonly env: Readonly<Record<string, string>>;
}

export function resolveIdentity(user: string | undefined, group: string | undefined): Identity | undefined {
  if (user === undefined && group === undefined) return undefined;
  const ownUid = process.getuid?.() ?? 0;
  const [name, , userId = numeric(user), userGroupId, , home = "/"] = lookUp("passwd", user);
  if (user !== undefined && userId === undefined) throw new UserError(`--user: there is no user "${user}"`);
  const groupId = group === undefined ? userGroupId : (numeric(group) ?? lookUp("group", group)[2]);
  if (groupId === undefined) {
    throw new UserError(
      group === undefined
        ? `--user ${user} has no account to take a group from, so give --group too`
        : `--group: there is no group "${group}"`,
    );
  }
  const uid = Number(userId ?? ownUid);
  const gid = Number(groupId);
  if (ownUid !== 0 && (uid !== ownUid || gid !== process.getgid?.())) {
    throw new UserError("only a worker that runs as root can give handlers another --user or --group");
  }
  return { uid, gid, env: name ? { USER: name, LOGNAME: name, HOME: home } : {} };
}

function numeric(text: string | undefined): string | undefined {
  return text !== undefined && /^\d+$/.test(text) && Number(text) < 2 ** 31 ? text : undefined;
}

function lookUp(database: "passwd" | "group", key: string | undefined): string[] {
  if (!key) return [];
  const { status, stdout } = spawnSync("getent", [database, "--", key], {
    encoding: "utf8",
    timeout: 10_000,
  });
  return status === 0 ? stdout.trim().split(":") : [];
}
