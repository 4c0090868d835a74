/** What one process tells the others about itself. They may be of another release, so all of it is checked. */

import { z } from "zod";

export const CLIENT_SORTS = [
  "ageMs",
  "publishRate",
  "deliveryRate",
  "consumers",
  "unacked",
  "unconfirmed",
] as const;
export type ClientSort = (typeof CLIENT_SORTS)[number];

const clientQuery = z.object({ filter: z.string(), sort: z.enum(CLIENT_SORTS).catch("ageMs") });

export const question = z.object({
  /** How far back the samples go. */
  historyMs: z.number().default(0),
  clients: clientQuery.optional(),
  dependents: z.boolean().optional(),
});

/** Rates are in messages a second. */
const rates = { published: z.number(), delivered: z.number() };

const tick = z.object({
  timeMs: z.number(),
  ...rates,
  confirmed: z.number(),
  latencyCounts: z.array(z.number()),
  nodes: z.array(z.object({ name: z.string(), ...rates })),
});

const client = z.object({
  address: z.string(),
  user: z.string().optional(),
  vhost: z.string().optional(),
  name: z.string().optional(),
  ageMs: z.number(),
  channels: z.number(),
  consumers: z.number(),
  unconfirmed: z.number(),
  unacked: z.number(),
  publishRate: z.number(),
  deliveryRate: z.number(),
  /** Of one of its latest publishes. */
  publishesTo: z.object({ exchange: z.string(), routingKey: z.string() }).optional(),
  /** On a row that sums the short connections of one name, login and host: how many end in a second. */
  connectionRate: z.number().optional(),
});

const text = z.string().optional();
const dependents = z.object({
  isPartial: z.boolean(),
  rows: z.array(
    z.object({
      user: text,
      vhost: text,
      name: text,
      product: text,
      queue: text,
      change: z.string(),
      setting: text,
    }),
  ),
});

const status = z.object({
  /** Its host's name and its port. The processes of one proxy share it. */
  name: z.string(),
  pid: z.number(),
  generation: z.number(),
  worker: z.number(),
  /** A later generation takes the new clients. */
  retired: z.boolean(),
  /** Its last reload or upgrade was refused. */
  refusedChange: z.boolean().optional(),
  version: z.string(),
  ready: z.boolean(),
  /** Why it is not ready. */
  reason: z.string(),
  home: z.string().optional(),
  /** The nodes that it cannot reach. */
  down: z.array(z.string()),
  clients: z.number(),
  publishRate: z.number(),
  deliveryRate: z.number(),
});

export const report = z.object({
  /** Its id as a peer. */
  id: z.string(),
  /** By its own clock. */
  timeMs: z.number(),
  status,
  history: z.array(tick),
  clients: z.object({ total: z.number(), rows: z.array(client) }).optional(),
  dependents: dependents.optional(),
});

export type ClientQuery = z.infer<typeof clientQuery>;
export type Question = z.input<typeof question>;
/** One second of one process's traffic. */
export type Tick = z.infer<typeof tick>;
export type ClientReport = z.infer<typeof client>;
/** The clients that could not do without Warren. */
export type Dependents = z.infer<typeof dependents>;
export type ProcessStatus = z.infer<typeof status>;
export type Report = z.infer<typeof report>;
