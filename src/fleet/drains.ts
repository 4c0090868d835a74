/** `warren drain` and `warren undrain`. Each refusal is a UserError that says what to do instead. */

import { UserError } from "../support/errors.ts";
import { queueKey } from "../support/queue-key.ts";
import type { VhostDrain } from "./drain-progress.ts";
import type { Moves } from "./move/moves.ts";
import { checkDrain, withDrain, withHomeNamed, withoutDrain } from "./move/orders.ts";
import { recordedId, successor, untilMended } from "./operator.ts";
import { save } from "./record/keeper.ts";
import type { Member } from "./record/member.ts";
import type { Roster } from "./record/roster.ts";
import { until } from "./wakeup.ts";

/** A drain answers once publishes have switched, unless that takes longer than this. */
const SWITCH_MS = 10_000;

export interface DrainOptions {
  readonly move?: boolean | undefined;
  readonly carriesDelays?: boolean | undefined;
  readonly leavesOutsiders?: boolean | undefined;
  readonly vhost?: string | undefined;
  readonly to?: string | undefined;
}

export async function drain(
  roster: Roster,
  moves: Moves,
  member: Member,
  options: DrainOptions & { readonly wasDown: boolean },
): Promise<void> {
  const { vhost, carriesDelays, leavesOutsiders, wasDown } = options;
  const move = options.move === true || carriesDelays === true;
  const id = await recordedId(roster, member);
  const { site } = moves;
  const node = roster.tagOf(member);
  const target = options.to === undefined ? undefined : roster.member(options.to);
  await untilMended(roster, member, target);
  const wanted = site.wanted();
  const isNew =
    vhost === undefined
      ? !roster.has(member, "draining")
      : !moves.layout.drains.some((each) => each.node === node && each.vhost === vhost);
  if (!wanted && (isNew || target))
    throw new UserError(`there is no home to take the publishes of node ${member.name}: ${roster.reason}`);
  if (vhost !== undefined) await checkVhost(moves, vhost);
  let order = { node, vhost, move, carriesDelays, leavesOutsiders, to: target && roster.tagOf(target) };
  if (wanted && (isNew || target))
    checkDrain(
      moves.layout,
      wanted,
      roster.members.map((each) => roster.tagOf(each)),
      order,
    );
  // The choice is kept, so that the vhost does not move again when another node joins or the home moves.
  if (wanted && vhost !== undefined && !target && wanted.destination(vhost) === node)
    order = { ...order, to: wanted.with(withDrain(moves.layout, order)).destination(vhost) };
  const next =
    isNew && vhost === undefined && roster.source === member.contact
      ? await successor(roster, member, target)
      : undefined;

  await moves.command(
    (layout) => withDrain(next ? withHomeNamed(layout, node) : layout, order),
    async () => {
      if (isNew) moves.report.clearMoved(node, vhost);
      roster.report({ kind: "drained", member, id, vhost, isNew, wasDown, successor: next });
      const what = `${vhost === undefined ? "" : `vhost ${JSON.stringify(vhost)} of `}node ${member.name}`;
      if (isNew) site.note("info", node, `an operator drains ${what}`);
      if (move) roster.journal.note("info", member.name, `an operator moves the messages of ${what}`);
      await save(roster);
    },
  );
  if (move) return;
  await until(
    roster.clock,
    () => !member.contact || site.wanted()?.sendsTo(vhost, node) === false,
    SWITCH_MS,
  );
  // The other proxies follow the switch a moment after this one.
  await moves.sharing
    .term()
    ?.settle()
    .catch(() => {});
}

export async function undrain(
  roster: Roster,
  moves: Moves,
  member: Member,
  vhost: string | undefined,
): Promise<void> {
  const id = await recordedId(roster, member);
  const node = roster.tagOf(member);
  const isDrained = roster.has(member, "draining");
  if (vhost !== undefined && isDrained)
    throw new UserError(`all of node ${member.name} is drained: run \`warren undrain ${member.name}\``);
  const ending = moves.layout.drains.filter(
    (each) => each.node === node && (vhost ?? each.vhost) === each.vhost,
  );
  if (ending.length === 0 && !isDrained) return vhost === undefined ? undefined : checkVhost(moves, vhost);
  await moves.command(
    (layout) => withoutDrain(layout, node, vhost),
    async () => {
      for (const { to, vhost: name } of ending)
        if (to && name !== undefined) moves.report.clearMoved(to, name);
      if (vhost === undefined) roster.report({ kind: "undrained", id });
      const what = `${vhost === undefined ? "" : `vhost ${JSON.stringify(vhost)} of `}node ${member.name}`;
      moves.site.note("info", node, `an operator undrained ${what}`);
      await save(roster);
    },
  );
}

export function vhostDrainsOf(roster: Roster, { layout, report, site }: Moves, member: Member): VhostDrain[] {
  const node = roster.tagOf(member);
  const unknown = { drained: false, handedOver: false, messages: 0, moved: 0, queues: [] };
  const drains = layout.drains.flatMap(({ node: from, vhost, to }) =>
    from === node && vhost !== undefined
      ? [
          {
            ...((member.contact?.drains ?? member.vhostDrains).get(vhost) ?? {
              ...unknown,
              isUncounted: true as const,
            }),
            vhost,
            to: to && site.nameOf(to),
            returning: false,
          },
        ]
      : [],
  );
  const returns = layout.returns
    .filter((back) => back.node === node)
    .map(({ vhost, to }) => {
      const stuck =
        layout.failed.find((each) => each.vhost === vhost && each.remedy) ??
        [...report.notes].find(
          ([key, { remedy }]) => remedy && key.startsWith(queueKey({ vhost, name: "" })),
        )?.[1];
      const problem = report.problem ?? (stuck && `${stuck.note}: ${stuck.remedy}`);
      const moved = to ? report.moved(to, vhost) : 0;
      return {
        ...unknown,
        moved,
        ...(problem && { problem }),
        vhost,
        to: to && site.nameOf(to),
        returning: true,
      };
    });
  return [...drains, ...returns];
}

async function checkVhost({ site }: Moves, vhost: string): Promise<void> {
  if (!(await site.groups(0)).has(vhost)) throw new UserError(`no vhost is named ${JSON.stringify(vhost)}`);
}
