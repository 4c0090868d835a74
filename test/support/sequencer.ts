import { BaseSequencer, type TestSpecification } from "vitest/node";

const LONGEST = /proxy\/(steady|faults|consumers|processes)|fleet-simulation\/|fleet\/(failover|handover)/;

/** Starts the files that take minutes first, so that no run ends waiting for one of them alone. */
export class LongestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    const rank = ({ moduleId }: TestSpecification) => Number(!LONGEST.test(moduleId));
    return (await super.sort(files)).toSorted((a, b) => rank(a) - rank(b));
  }
}
