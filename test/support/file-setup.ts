import { afterAll } from "vitest";
import { cleanup } from "./cleanup.ts";

afterAll(cleanup);
