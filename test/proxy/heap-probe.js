// Loaded into the proxy under test. Its resident size mostly shows when garbage was last collected, so on
// SIGUSR2 it collects and reports what is still in use.
process.on("SIGUSR2", () => {
  globalThis.gc();
  setImmediate(() => {
    globalThis.gc();
    const { heapUsed, external } = process.memoryUsage();
    console.log(JSON.stringify({ liveBytes: heapUsed + external }));
  });
});
