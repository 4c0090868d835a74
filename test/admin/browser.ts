import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { chromium, type Browser, type Page } from "playwright-core";
import { fetchDebianPackages, findProgram } from "../../src/dev/debian-packages.ts";
import { onCleanup, tempDir } from "../support/index.ts";

const QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"];

/** The browser in WARREN_TEST_BROWSER, or the machine's Chromium, or else Debian's, unpacked. */
export async function obtainBrowser() {
  const installed =
    process.env.WARREN_TEST_BROWSER ?? findProgram("chromium") ?? findProgram("google-chrome");
  return installed ? { executablePath: installed } : await unpackedChromium();
}

export async function startBrowser(): Promise<Browser> {
  const browser = await chromium.launch({ args: QUIET, ...(await obtainBrowser()) });
  onCleanup(() => browser.close());
  return browser;
}

async function unpackedChromium() {
  const { root, env } = await fetchDebianPackages(["chromium", "fonts-dejavu-core"]);
  // The launcher in usr/bin knows only the installed paths.
  const executablePath = join(root, "usr/lib/chromium/chromium");
  if (!existsSync(executablePath)) throw new Error("set WARREN_TEST_BROWSER to a Chrome or Chromium");
  // A machine with no fonts of its own would draw no text.
  const dir = tempDir();
  const fonts = `<dir>/usr/share/fonts</dir><dir>${root}/usr/share/fonts</dir><cachedir>${dir}</cachedir>`;
  const aliases = `<include ignore_missing="yes">/etc/fonts/conf.d</include>`;
  writeFileSync(join(dir, "fonts.conf"), `<fontconfig>${fonts}${aliases}</fontconfig>`);
  // PulseAudio's library finds its other half by an absolute path.
  const libraries = env.LD_LIBRARY_PATH.split(":").flatMap((folder) => [folder, join(folder, "pulseaudio")]);
  const own = { LD_LIBRARY_PATH: libraries.join(":"), FONTCONFIG_FILE: join(dir, "fonts.conf") };
  return { executablePath, env: { ...process.env, ...own } };
}

/** With WARREN_TEST_SCREENSHOTS set to a folder, saves the page there: wide and narrow, light and dark. */
export async function photograph(page: Page, name: string) {
  const dir = process.env.WARREN_TEST_SCREENSHOTS;
  if (!dir) return;
  const size = page.viewportSize()!;
  for (const colorScheme of ["dark", "light"] as const) {
    for (const width of [390, size.width]) {
      await page.emulateMedia({ colorScheme });
      await page.setViewportSize({ ...size, width });
      await page.screenshot({ path: join(dir, `${name}-${colorScheme}-${width}.png`), fullPage: true });
    }
  }
}
