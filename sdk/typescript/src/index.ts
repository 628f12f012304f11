export { Client } from "./client.js";
export { CapacityError, FiresteelError, NotFoundError, ProcessExitError, TemplateNotFoundError, TimedOutError, UnreachableError } from "./errors.js";
export type { Chunk, Command, Options, Process, Result } from "./processes.js";
export type { Sandbox } from "./sandbox.js";
export type { Settings } from "./transport.js";
export type * from "./wire.js";
