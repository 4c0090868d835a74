// Loaded into the proxy that the benchmark compares with: it reads every link as soon as there is input.
import { Pacer } from "../../dist/core/upstream/pacer.js";

Pacer.prototype.restAfter = () => 0;
