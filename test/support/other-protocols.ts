/** Clients of the protocols that Warren does not speak, which connect straight to a broker. */

import { once } from "node:events";
import { connect } from "node:net";
import rhea from "rhea";
import { reservePort } from "../../src/dev/ports.ts";
import { ADMIN, type Rabbit } from "../../src/dev/rabbit.ts";
import { until } from "./until.ts";

export interface Subscriber {
  readonly bodies: string[];
  close(): void;
}

export async function otherProtocols() {
  const [mqtt, stomp] = [await reservePort(), await reservePort()];
  return {
    ports: { mqtt, stomp },
    plugins: ["rabbitmq_mqtt", "rabbitmq_stomp", "rabbitmq_amqp1_0"],
    extraConfig: `mqtt.listeners.tcp.1 = 127.0.0.1:${mqtt}\nstomp.listeners.tcp.1 = 127.0.0.1:${stomp}`,
  };
}

const text = (value: string) => Buffer.concat([Buffer.from([0, value.length]), Buffer.from(value)]);

/** MQTT 3.1.1 at QoS 1, for packets of under 128 bytes. */
function connectMqtt(port: number, vhost: string, id: string, isClean: boolean) {
  const socket = connect(port, "127.0.0.1").on("error", () => {});
  const send = (kind: number, ...parts: Uint8Array[]) =>
    socket.write(Buffer.concat([Buffer.from([kind, Buffer.concat(parts).length]), ...parts]));
  const flags = Buffer.from([4, isClean ? 0xc2 : 0xc0, 0, 0]);
  send(0x10, text("MQTT"), flags, text(id), text(`${vhost}:${ADMIN.username}`), text(ADMIN.password));
  return { socket, send, close: () => void socket.end(Buffer.from([0xe0, 0])) };
}

/** On a connection of its own. Resolves once the broker has acknowledged it. */
export async function publishMqtt(port: number, vhost: string, topic: string, body: string) {
  const { socket, send, close } = connectMqtt(port, vhost, "device", true);
  await once(socket, "data");
  send(0x32, text(topic), Buffer.from([0, 1]), Buffer.from(body));
  await once(socket, "data");
  close();
}

export async function subscribeMqtt(
  port: number,
  vhost: string,
  id: string,
  topic: string,
  isClean: boolean,
) {
  const { socket, send, close } = connectMqtt(port, vhost, id, isClean);
  const bodies: string[] = [];
  let [rest, isSubscribed] = [Buffer.alloc(0), false];
  socket.on("data", (bytes: Buffer) => {
    for (rest = Buffer.concat([rest, bytes]); rest.length >= 2 + rest[1]; rest = rest.subarray(2 + rest[1])) {
      const [kind, packet] = [rest[0] >> 4, rest.subarray(2, 2 + rest[1])];
      if (kind === 2) send(0x82, Buffer.from([0, 1]), text(topic), Buffer.from([1]));
      isSubscribed ||= kind === 9 && packet[2] === 1;
      if (kind !== 3) continue;
      const [idAt, idBytes] = [2 + packet.readUInt16BE(), rest[0] & 6];
      bodies.push(packet.subarray(idAt + idBytes).toString());
      if (idBytes) send(0x40, packet.subarray(idAt, idAt + 2));
    }
  });
  await until(() => isSubscribed);
  return { bodies, close } satisfies Subscriber;
}

export async function subscribeStomp(port: number, vhost: string, destination: string) {
  const socket = connect(port, "127.0.0.1").on("error", () => {});
  const bodies: string[] = [];
  let [rest, isSubscribed] = ["", false];
  socket.on("data", (bytes) => {
    const frames = (rest + bytes.toString()).split("\0");
    rest = frames.pop()!;
    isSubscribed ||= frames.some((frame) => /^\n*RECEIPT/.test(frame));
    bodies.push(...frames.flatMap((frame) => /^\n*MESSAGE.*?\n\n(.*)/s.exec(frame)?.[1] ?? []));
  });
  const login = `login:${ADMIN.username}\npasscode:${ADMIN.password}`;
  socket.write(`CONNECT\naccept-version:1.2\nhost:${vhost}\n${login}\n\n\0`);
  socket.write(`SUBSCRIBE\nid:1\nreceipt:1\ndestination:${destination}\n\n\0`);
  await until(() => isSubscribed);
  return { bodies, close: () => void socket.end("DISCONNECT\n\n\0") } satisfies Subscriber;
}

export async function subscribeAmqp10({ host, port }: Rabbit, vhost: string, queue: string) {
  const connection = rhea
    .create_container()
    .connect({ host, port, hostname: `vhost:${vhost}`, ...ADMIN, reconnect: false })
    .on("disconnected", () => {});
  const bodies: string[] = [];
  const receiver = connection.open_receiver(`/amq/queue/${queue}`);
  receiver.on("message", ({ message }) => bodies.push(String(message.body.content ?? message.body)));
  await once(receiver, "receiver_open");
  // RabbitMQ 3's plugin can send a message just after it has detached the link, which rhea throws over.
  const ignoreLateTransfer = (error: Error) => {
    if (error.message !== "transfer after detach") throw error;
  };
  return { bodies, close: () => connection.on("error", ignoreLateTransfer).close() } satisfies Subscriber;
}
