import { fetchDebianPackages, findProgram } from "../../src/dev/debian-packages.ts";

/** The distribution's own Python, whatever else is on the PATH, and an environment in which it finds pika. */
export async function obtainPika() {
  const { root, env } = await fetchDebianPackages(["python3-pika"]);
  return { python: findProgram("python3", `${root}/usr/bin:/usr/bin`)!, env: { ...process.env, ...env } };
}
