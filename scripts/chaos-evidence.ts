/** Says what lay behind a duplicate or a stall, while the evidence is still there. */

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import type { Ledger } from "../test/fleet/ledger.ts";
import type { Rabbit, Warren } from "../test/support/index.ts";

const REMEMBERED_DELIVERIES = 100_000;
const EXPLAINED_DUPLICATES = 500;
const LOG_LINES = 40;

/** Each queue's Raft state and consumers, and where each channel's process is. */
const BROKER_STATE = `
  Fifo = fun(Id) -> catch ra:local_query(Id, fun(S) -> {rabbit_fifo:overview(S), rabbit_fifo:query_consumers(S)} end, 2000) end,
  Members = [{Name, node()} || Q <- rabbit_amqqueue:list(), {Name, _} <- [amqqueue:get_pid(Q)]],
  io:format("~200p~n", [[
    {nodes, nodes()},
    {metadata, catch ra:key_metrics({rabbitmq_metadata, node()})},
    [{Id, ra_leaderboard:lookup_leader(element(1, Id)), catch ra:key_metrics(Id), Fifo(Id)} || Id <- Members],
    [{Pid, process_info(Pid, [current_function, message_queue_len])} || Pid <- rabbit_channel:list_local()]
  ]]).`;

const time = () => new Date().toISOString().slice(11, 23);

export function note(text: string) {
  console.error(`${time()} ${text}`);
}

/** Prints both deliveries of a duplicate, and what the proxies have logged since the last one. */
export function explainDuplicates(ledger: Ledger, proxies: Warren[]) {
  const deliveries: string[] = [];
  const printed = proxies.map(() => 0);
  let explained = 0;
  ledger.onDelivery = (id, { fields, properties }, url) => {
    const proxy = proxies.findIndex((each) => each.url === url) + 1;
    const mark = fields.redelivered
      ? `redelivered ${properties.headers?.["x-delivery-count"] ?? ""}`
      : "unmarked";
    const [slot, prefix] = [id % REMEMBERED_DELIVERIES, `${id} of ${fields.routingKey}`];
    const [before, now] = [deliveries[slot], `${prefix} at ${time()} through proxy ${proxy}, ${mark}`];
    deliveries[slot] = now;
    if (!before?.startsWith(prefix) || ledger.excused.has(id) || ++explained > EXPLAINED_DUPLICATES) return;
    note(`duplicate: ${before}; and ${now}`);
    proxies.forEach(({ logs }, index) => {
      printLog(index, logs.slice(printed[index]).slice(-LOG_LINES / 4));
      printed[index] = logs.length;
    });
  };
}

export async function explainStall(ledger: Ledger, proxies: Warren[], brokers: Rabbit[]) {
  note(`stall: ${JSON.stringify(ledger.backlog)}`);
  proxies.forEach(({ logs }, index) => printLog(index, logs.slice(-LOG_LINES)));
  for (const broker of brokers) {
    console.error(`${broker.name}:`, await broker.ctl("eval", BROKER_STATE).catch(String));
    const log = await readFile(join(broker.dir, "rabbit.log"), "utf8");
    const lines = log.split("\n").filter((line) => /\[(error|warning|notice)\]/.test(line));
    console.error(lines.slice(-LOG_LINES).join("\n"));
  }
}

function printLog(index: number, lines: object[]) {
  for (const line of lines) console.error(`  proxy ${index + 1}: ${JSON.stringify(line)}`);
}
