/** What `drain` and `undrain` write into the layout. Pure. */

import { UserError } from "../../support/errors.ts";
import { shellWord } from "../rabbit/connect.ts";
import { type Drain, editEveryPlace, type SharedLayout } from "./layout.ts";
import type { Wanted } from "./wanted.ts";

/** A command has what was not carried tried again. The deliveries that breaks have spent stay spent. */
function failedOutside({ failed }: SharedLayout, vhost: string | undefined): SharedLayout["failed"] {
  return failed.flatMap((each) => {
    if ((vhost ?? each.vhost) !== each.vhost) return [each];
    return each.breaks ? [{ ...each, remedy: undefined, missing: undefined }] : [];
  });
}

/** A drain that is given again keeps what it had, and gains what is new. */
export function withDrain(layout: SharedLayout, drain: Drain): SharedLayout {
  const isSame = ({ node, vhost }: Drain): boolean => node === drain.node && vhost === drain.vhost;
  const before = layout.drains.find(isSame);
  // What an operator sent to a node goes on to that node's own successor.
  const others = layout.drains
    .filter((other) => !isSame(other))
    .map((other) =>
      drain.vhost === undefined && drain.to && other.to === drain.node ? { ...other, to: drain.to } : other,
    );
  return {
    ...layout,
    failed: failedOutside(layout, drain.vhost),
    drains: [
      ...others,
      {
        ...drain,
        to: drain.to ?? before?.to,
        move: drain.move || before?.move === true,
        carriesDelays: drain.carriesDelays || before?.carriesDelays,
        leavesOutsiders: drain.leavesOutsiders || before?.leavesOutsiders,
      },
    ],
    returns: layout.returns.filter(
      ({ node, vhost }) => node !== drain.node || (drain.vhost ?? vhost) !== vhost,
    ),
  };
}

/** Without a vhost, it ends every drain of the node. */
export function withoutDrain(layout: SharedLayout, node: string, vhost: string | undefined): SharedLayout {
  const ended = layout.drains.filter(
    (drain) => drain.node === node && (vhost ?? drain.vhost) === drain.vhost,
  );
  return {
    ...layout,
    failed: failedOutside(layout, vhost),
    drains: layout.drains.filter((drain) => !ended.includes(drain)),
    returns: [
      ...layout.returns,
      ...ended.flatMap((drain) => (drain.vhost === undefined ? [] : [{ ...drain, vhost: drain.vhost }])),
    ],
  };
}

/** Names the home wherever it is meant, so that publishes stay where they are when the home moves. */
export function withHomeNamed(layout: SharedLayout, home: string): SharedLayout {
  return editEveryPlace(layout, ({ node = home, keys }) => ({ node, keys }));
}

/** Throws if a vhost would be left with no node, or if `to` cannot take it. */
export function checkDrain(
  layout: SharedLayout,
  wanted: Wanted,
  nodes: readonly string[],
  { node, vhost, to }: Drain,
): void {
  const undrain = (id: string, name: string | undefined): string =>
    `\`warren undrain ${wanted.name(id)}${name === undefined || wanted.facts(id)?.drained ? "" : ` --vhost ${shellWord(name)}`}\``;
  if (to === node) throw new UserError(`node ${wanted.name(node)} cannot take over from itself`);
  if (to !== undefined && wanted.isDrained(vhost, to))
    throw new UserError(`node ${wanted.name(to)} is drained: run ${undrain(to, vhost)} first`);
  if (to !== undefined && !wanted.facts(to)?.ready) throw new UserError(`node ${wanted.name(to)} is not up`);
  // Draining a node that is down is how an operator gives up on it.
  if (vhost === undefined && wanted.facts(node)?.lost) return;
  const others = nodes.filter((id) => id !== node && wanted.facts(id)?.ready);
  for (const name of vhost === undefined ? layout.drains.flatMap((drain) => drain.vhost ?? []) : [vhost]) {
    if (others.some((id) => !wanted.isDrained(name, id))) continue;
    const advice = others.length > 0 ? `: run ${undrain(others[0]!, name)} first` : "";
    throw new UserError(`no other node is up to take over vhost ${JSON.stringify(name)}${advice}`);
  }
}
