// What can go wrong.

import type { Result } from "./processes.js";
import type { ErrorCode, ErrorInfo } from "./wire.js";

/** Any failure. `code` is the API's, if the server has refused the call. */
export class FiresteelError extends Error {
  constructor(message: string, readonly code?: ErrorCode) {
    super(message);
    this.name = new.target.name;
  }
}

/** There is no such sandbox, file, process or snapshot. */
export class NotFoundError extends FiresteelError {}

export class TemplateNotFoundError extends NotFoundError {}

/** The token's quota is used up, or the host has no room. */
export class CapacityError extends FiresteelError {}

/** The server cannot be reached, or the connection has been lost. */
export class UnreachableError extends FiresteelError {}

/** A command, a piece of code or a request has run out of time. A command's `result` has what it had written. */
export class TimedOutError extends FiresteelError {
  constructor(message: string, readonly result?: Result) {
    super(message);
  }
}

/** A command has ended with a code other than 0. */
export class ProcessExitError extends FiresteelError {
  constructor(readonly result: Result) {
    const said = result.stderr.trim().slice(-1000);
    super(`the command has ended with code ${result.code}${said && `: ${said}`}`);
  }
}

const KINDS: Partial<Record<ErrorCode, typeof FiresteelError>> = {
  not_found: NotFoundError,
  template_not_found: TemplateNotFoundError,
  quota_exceeded: CapacityError,
  no_capacity: CapacityError,
  too_many_requests: CapacityError,
};

export function refusal({ code, message }: ErrorInfo): FiresteelError {
  return new (KINDS[code] ?? FiresteelError)(message, code);
}
