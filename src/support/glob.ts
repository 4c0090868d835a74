/** Throws a SyntaxError for a range that runs backward. */
export function globToRegExp(glob = "*"): RegExp {
  const source = glob.replace(/\*+|\?|\[!?[^\]\\]+\]|\\?[^]/gu, (part) => {
    if (part.startsWith("*")) return ".*";
    if (part === "?") return ".";
    if (part.length > 2 && part.startsWith("[")) return part.replace(/^\[!/, "[^");
    return part.replace(/^\\(?=[^])/, "").replace(/[$()*+./?[\\\]^{|}]/, "\\$&");
  });
  return new RegExp(`^${source}$`, "su");
}

export function isGlob(glob: string): boolean {
  try {
    globToRegExp(glob);
    return true;
  } catch {
    return false;
  }
}
