import { run } from "../../src/dev/child.ts";
import { obtainRabbit } from "../../src/dev/rabbit-install.ts";

/** Tests run the built CLI, as users do. */
export default async function setup() {
  await Promise.all([run(["npm", "run", "--silent", "build"]), obtainRabbit()]);
}
