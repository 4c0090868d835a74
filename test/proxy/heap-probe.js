// Loaded into the proxy under test. Its resident size mostly shows when garbage was last collected, so on
// SIGWINCH it collects and reports what is still in use.
process.on("SIGWINCH", () => {
  globalThis.gc();
  setImmediate(() => {
    globalThis.gc();
    const { heapUsed, external } = process.memoryUsage();
    console.log(JSON.stringify({ liveBytes: heapUsed + external }));
  });
});
