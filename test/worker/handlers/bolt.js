// A bolt that blocks as storm.py does, and behaves as the first value of each tuple tells it to.

import { execFileSync, spawn } from "node:child_process";
import { appendFileSync, existsSync, readFileSync, readSync, writeFileSync, writeSync } from "node:fs";

const chunk = Buffer.alloc(65536);
const early = [];
const held = [];
const hoard = [];
let input = "";

const write = (text) => {
  const bytes = Buffer.from(text);
  for (let at = 0; at < bytes.length;) at += writeSync(1, bytes, at);
};
const send = (frame) => write(`${JSON.stringify(frame)}\nend\n`);
const hang = (ms = Infinity) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
const shell = (script) => execFileSync("/bin/sh", ["-c", script], { stdio: "inherit" });

function read() {
  while (!input.includes("\nend\n")) {
    const size = readSync(0, chunk);
    if (size === 0) process.exit(0);
    input += chunk.toString("latin1", 0, size);
  }
  const text = input.slice(0, input.indexOf("\nend\n"));
  input = input.slice(text.length + 5);
  return Object.assign(JSON.parse(text), { text });
}

function emit(frame) {
  send({ command: "emit", ...frame });
  for (let next = read(); ; next = read()) {
    if (Array.isArray(next)) return [...next];
    early.push(next);
  }
}

const acts = {
  hang() {
    writeSync(2, "stuck in a lock\n");
    hang();
  },
  spin() {
    for (;;);
  },
  eat() {
    while (hoard.length < 100) hang(hoard.push(Buffer.alloc(8 << 20, 1)) && 20);
  },
  junk: () => write("debug: got here\n"),
  nan: (id) => write(`{"command":"emit","anchors":["${id}"],"tuple":[NaN]}\nend\n`),
  endless() {
    write('{"command":"log","msg":"');
    for (;;) write("x".repeat(65536));
  },
  stranger: () => send({ command: "ack", id: "12345" }),
  quit() {
    write('{"command":"emit","tup');
    process.exit(0);
  },
  segv: () => process.kill(process.pid, "SIGSEGV"),
  // What pystorm does with an exception.
  raise(id) {
    send({ command: "error", msg: "Traceback:\n  line 7\nValueError: no good" });
    send({ command: "sync" });
    send({ command: "fail", id });
    hang(100);
    process.exit(1);
  },
  // What a library in the bolt might do: run a program that shares its stdout.
  forge: () => shell(`for id in 0 1 2 3 4; do printf '{"command":"ack","id":"%s"}\\nend\\n' $id; done`),
  splice(id) {
    write(`{"command":"emit","anchors":["${id}"],"tuple":["first half`);
    shell("echo warning: deprecated");
    write(`second half"]}\nend\n`);
  },
  flood: () => shell("yes 'warning: something is deprecated' | head -c 1000000 >/dev/stderr"),
  family() {
    spawn(new URL("family.sh", import.meta.url).pathname, { stdio: "inherit" });
    while (!existsSync("go")) hang(20);
  },
  gate() {
    while (!existsSync("go")) hang(20);
  },
  burst(id) {
    for (let count = 0; count < 100; count++) {
      send({ command: "emit", anchors: id, tuple: ["x".repeat(100_000)], need_task_ids: false });
      appendFileSync("emitted", "\n");
    }
  },
  slow: () => hang(400),
  chatty() {
    send({ command: "log", msg: "a warning", level: 3 });
    send({ command: "metrics", name: "seen", params: 1 });
    send({ command: "something new" });
    send({ command: "emit", stream: "nowhere", tuple: [1], need_task_ids: false });
    send({ command: "emit", stream: "side", tuple: ["direct"], task: 99 });
    emit({ stream: "side", tuple: emit({ stream: "side", tuple: ["asked"] }) });
  },
};

const setup = read();
writeFileSync(`${setup.pidDir}/${process.pid}`, "");
writeFileSync("handshake", `${setup.text}\n`);
send({ pid: process.pid });
if (existsSync("broken")) throw new Error(readFileSync("broken", "utf8"));

for (;;) {
  const { id, stream, tuple, text } = early.shift() ?? read();
  if (Array.isArray(JSON.parse(text))) throw new Error("task ids that nothing asked for");
  if (stream === "__heartbeat") {
    send({ command: "sync" });
  } else if (stream === "__tick") {
    for (const each of [...held.splice(0), id]) send({ command: "ack", id: each });
  } else {
    const word = String(tuple[0]).slice(0, 20).split(" ")[0];
    appendFileSync("seen", `${text.slice(0, 300)}\n`);
    if (word === "batch") held.push(id);
    else if (word === "raw") {
      write(`{"command":"emit","need_task_ids":false,\r\n"tuple":${tuple[0].slice(4)}}\r\nend\r\n`);
      send({ command: "ack", id });
    } else if (word === "loose") emit({ tuple });
    else if (word === "vary") {
      for (const value of [hoard.push(id), "same"]) emit({ anchors: [id], tuple: [value] });
      send({ command: "fail", id });
    } else {
      acts[word]?.(id);
      emit({ anchors: [id], tuple: word === "flood" ? [tuple[0].length] : tuple });
      send({ command: "ack", id });
    }
  }
}
