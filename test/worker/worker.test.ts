/** One file, so that one broker serves them all. */

import "./edges.ts";
import "./exec.ts";
import "./features.ts";
import "./multilang.ts";
