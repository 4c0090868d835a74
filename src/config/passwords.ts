/** Nodes' passwords that come from files. */

import { readText } from "../certs/files.ts";
import { messageOf, UserError } from "../support/errors.ts";
import type { Config, NodeConfig } from "./schema.ts";

/** The config with each `passwordFile` as it is now. It is the same object if none has changed. */
export async function withPasswords(config: Config): Promise<Config> {
  const nodes = await Promise.all(config.nodes.map(withPassword));
  return nodes.every((node, index) => node === config.nodes[index]) ? config : { ...config, nodes };
}

async function withPassword(node: NodeConfig): Promise<NodeConfig> {
  if (node.passwordFile === undefined) return node;
  try {
    const [password, ...more] = (await readText(node.passwordFile)).match(/[^\r\n\uFEFF]+/g) ?? [];
    if (password === undefined || more.some((line) => line.trim()))
      throw new UserError(`${node.passwordFile} must have the password as its only line`);
    return password === node.password ? node : { ...node, password };
  } catch (error) {
    throw new UserError(`the passwordFile of node ${node.name}: ${messageOf(error)}`);
  }
}
