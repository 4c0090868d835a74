#!/usr/bin/env node
// The first bolt: turns [place, text] into [place, word] for each word.

import { createInterface } from "node:readline";

const send = (frame) => process.stdout.write(`${JSON.stringify(frame)}\nend\n`);

function split({ id, tuple: [place, text] }) {
  const words = text.toLowerCase().match(/\p{L}+/gu) ?? [];
  for (const [index, word] of words.entries()) {
    send({ command: "emit", anchors: [id], tuple: [`${place}:${index + 1}`, word], need_task_ids: false });
  }
  send({ command: "ack", id });
}

// The worker writes each frame's JSON on one line.
for await (const line of createInterface({ input: process.stdin })) {
  if (line === "end") continue;
  const frame = JSON.parse(line);
  if (frame.pidDir) send({ pid: process.pid });
  else if (frame.stream === "__heartbeat") send({ command: "sync" });
  else split(frame);
}
