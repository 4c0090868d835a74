await (process.argv.includes("--cluster") ? import("./chaos-cluster.ts") : import("./chaos.ts"));

export {};
