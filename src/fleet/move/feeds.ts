/** Takes a node's feeds to where their vhost has gone: each starts there before it stops here. */

import {
  FEDERATE_THROUGH_WARREN,
  federatesItself,
  isFeed,
  type Item,
  labelOf,
  multiplies,
  namesNoHost,
  type Row,
  SHAPES,
} from "../definitions/definitions.ts";
import { shellWord } from "../rabbit/connect.ts";
import { ManagementError, path } from "../rabbit/management.ts";
import { LIST_FRESH_MS } from "../rabbit/outsiders.ts";
import type { Contact } from "../record/member.ts";
import type { RosterSite } from "./roster-site.ts";
import type { Sharing } from "./sharing.ts";

/** A feed that is still on the node. */
export interface WaitingFeed {
  readonly vhost: string;
  /** Undefined while it only waits for its turn. */
  readonly problem?: string;
}

async function feedsOn({ reader }: Contact): Promise<Item[]> {
  return [...(await reader.reread("parameters", SHAPES.parameters.list)).values()].filter(isFeed);
}

/** Undefined if the node does not say, as without the feed's management plugin. */
async function runsOn(
  { management, outsiders }: Contact,
  { vhost, component, name, value }: Row,
): Promise<boolean | undefined> {
  if (component !== "shovel") {
    const links = await management.get<{ upstream: string; status: string }[]>(
      path`/federation-links/${vhost}`,
    );
    const own = links?.filter(({ upstream }) => upstream === name) ?? [];
    return own.length > 0 ? own.every(({ status }) => status === "running") : undefined;
  }
  const shovels = await management.get<{ name: string; state: string }[]>(path`/shovels/${vhost}`);
  if (shovels) return shovels.some((each) => each.name === name && each.state === "running");
  // A shovel connects to its destination only once it has reached its source.
  return namesNoHost(value, "dest-uri")
    ? (await outsiders.read(LIST_FRESH_MS)).shovels.includes(name)
    : undefined;
}

/** Only the mover acts, so that two proxies cannot each stop the one that the other relies on. */
export async function moveFeeds(
  { site, sharing }: { site: RosterSite; sharing: Sharing },
  contact: Contact,
  node: string,
): Promise<WaitingFeed[]> {
  const waiting: WaitingFeed[] = [];
  for (const feed of await feedsOn(contact)) {
    const { vhost, component, name, value } = feed.row;
    const wanted = site.wanted();
    const to = wanted?.destination(vhost);
    const target = to && to !== node && wanted?.facts(to)?.ready ? site.member(to)?.contact : undefined;
    const isDrained = wanted?.isDrained(vhost, node);
    if (!target || (isDrained && wanted?.sendsTo(vhost, node))) {
      waiting.push({ vhost });
      continue;
    }
    const label = labelOf(feed);
    if (isDrained && federatesItself(feed.row)) {
      waiting.push({
        vhost,
        problem: `the ${label} names no host, so it cannot move: ${FEDERATE_THROUGH_WARREN}`,
      });
      continue;
    }
    const there = (await feedsOn(target)).find(({ key }) => key === feed.key);
    let isThere = there?.content === feed.content;
    if (isDrained && !isThere && sharing.isMover) {
      await target.management
        .call("PUT", SHAPES.parameters.path(feed.row), { body: { value } })
        .catch((error: unknown) => {
          if (!(error instanceof ManagementError) || error.status === undefined) throw error;
          // The broker's reason would quote a URI, with its password.
          throw new ManagementError(`node ${target.name} refuses the ${label}: enable its plugin there`);
        });
      isThere = (await feedsOn(target)).some(({ key }) => key === feed.key);
      if (isThere) site.note("info", node, `the ${label} now runs on node ${target.name}`);
    }
    const status = `rabbitmqctl ${component === "shovel" ? "shovel" : "federation"}_status`;
    const runs = isThere ? await runsOn(target, feed.row) : undefined;
    if (runs === false) {
      const problem = `the ${label} does not run on node ${target.name} yet, so it goes on here: \`${status}\` there says why`;
      waiting.push({ vhost, problem });
    } else if (isThere && (multiplies(feed.row) || !runs)) {
      const command = `rabbitmqctl clear_parameter -p ${[vhost, component, name].map(shellWord).join(" ")}`;
      const conditions = [
        ...(runs ? [] : [`\`${status}\` on node ${target.name} shows it running`]),
        ...(multiplies(feed.row) ? ["its queue at the source is empty, which stopping it deletes"] : []),
      ];
      const problem =
        `the ${label} is also on node ${target.name}${multiplies(feed.row) ? ", so its messages come twice" : ""}: ` +
        `once ${conditions.join(", and ")}, run \`${command}\` on node ${contact.name}`;
      waiting.push({ vhost, problem });
    } else if (isThere && sharing.isMover) {
      await contact.management.call("DELETE", SHAPES.parameters.path(feed.row));
      site.note(
        "info",
        node,
        `the ${label} was stopped on node ${contact.name}, as node ${target.name} runs it`,
      );
    } else waiting.push({ vhost });
  }
  return waiting;
}
