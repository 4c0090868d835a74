import { z } from "zod";
import { configSchema, OPTIONAL_SECTIONS } from "./schema.ts";

const VARIABLE = "\\$\\{\\w+\\}";

/** Describes the file as it is written, for editors: any value may be a `${VAR}`. */
export function configJsonSchema(): object {
  const schema = z.toJSONSchema(configSchema, {
    io: "input",
    target: "draft-7",
    override({ jsonSchema }) {
      if (jsonSchema.pattern) jsonSchema.pattern += `|${VARIABLE}`;
      if (!jsonSchema.enum) return;
      jsonSchema.anyOf = [{ enum: jsonSchema.enum }, { pattern: VARIABLE }];
      delete jsonSchema.enum;
    },
  });
  for (const key of OPTIONAL_SECTIONS) {
    const section = schema.properties![key] as { type: unknown };
    section.type = [section.type, "null"];
  }
  return { title: "Warren's config", ...schema };
}
