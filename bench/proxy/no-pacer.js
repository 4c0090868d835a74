// Loaded into the proxy that the benchmark compares with: it reads every socket as soon as there is input.
import { Pacer } from "../../dist/core/pacer.js";

Pacer.prototype.tick = () => {};
