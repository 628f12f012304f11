// Code generated from the OpenAPI document by `make docs`. DO NOT EDIT.

/** Each step has a number, and several may run at once. */
export interface BuildEvent {
  error?: ErrorInfo;
  image?: Image;
  step?: number;
  text?: string;
  title?: string;
  type: "begun" | "output" | "cached" | "done" | "failed" | "warning" | "built" | "error";
}

export interface BuildRequest {
  args?: Record<string, string>;
  /** The id of an upload. */
  context?: string | null;
  /** Its text. By default it is the context's. */
  dockerfile?: string | null;
  /** Its path in the context, in place of that. */
  file?: string | null;
  /** `URL[#REF[:FOLDER]]`, in place of that. */
  git?: string | null;
  labels?: Record<string, string>;
  no_cache?: boolean;
  /** No RUN has a network. */
  offline?: boolean;
  pull?: boolean;
  /** For `RUN --mount=type=secret`. `GIT_AUTH_TOKEN` is for the clone too. */
  secrets?: Record<string, string>;
  tags?: string[];
  target?: string | null;
}

/** What it does not name stays. */
export interface Change {
  /** Each is attached, or takes the place of the one at its path. */
  code_disks?: DiskMount[];
  cpus?: number | null;
  /** The paths of code disks. */
  detach?: string[];
  env?: Record<string, string>;
  /** Laid over those that it has, like `env`. */
  labels?: Record<string, string>;
  lifetime?: Lifetime | null;
  memory_mib?: number | null;
  network?: Network | null;
}

export interface Chmod {
  /** In octal. */
  mode: string;
  path: string;
}

export interface Code {
  code: string;
  /** For this code alone. */
  env?: Record<string, string>;
  language?: Language;
  /** Each name has variables of its own. By default it is `default`. */
  session?: string | null;
  /** It is then interrupted. If it has not stopped 5 seconds later, its session is ended. */
  timeout_seconds?: number | null;
}

export interface CodeError {
  name: string;
  traceback: string;
  value: string;
}

/** A value, in each form that it has. Images are in Base64. */
export interface CodeResult {
  html: string | null;
  /** Whether it is that of the last expression, and not one that was displayed. */
  is_main_result: boolean;
  jpeg: string | null;
  /** For a list, a dictionary or a plain object. */
  json: unknown;
  latex: string | null;
  markdown: string | null;
  png: string | null;
  svg: string | null;
  text: string;
}

export interface CodeSession {
  /** Its language, a hyphen and its name. */
  id: string;
  language: Language;
  workdir: string;
}

/** Without an `image` or a `dockerfile`, the rest is laid over a ready-made definition. */
export interface Definition {
  cpus?: number | null;
  /** Its text. It has no files to copy. */
  dockerfile?: string | null;
  env?: Record<string, string>;
  /** A ready-made definition, such as `python` or `node`. By default it is the template's own name. */
  from?: string | null;
  image?: string | null;
  memory_mib?: number | null;
  /** A shell command, tried until it succeeds. */
  ready?: string | null;
  /** How long `ready` may take to succeed. By default 120. */
  ready_seconds?: number | null;
  /** Shell commands, run in order as the image's user. Only their files are kept. */
  setup?: string[];
  /** A shell command, which is then running in every sandbox. */
  start?: string | null;
  /** For `start`, `ready` and all later processes. */
  user?: string | null;
  workdir?: string | null;
}

export interface DiskMount {
  /** As `POST /v1/disks` has given it. */
  disk: string;
  path: string;
  writable?: boolean;
}

export interface ErrorInfo {
  code: ErrorCode;
  message: string;
  /** Whether the same request may succeed if it is sent again soon. */
  retryable: boolean;
}

export type ErrorCode = "invalid_request" | "unauthorized" | "expired" | "forbidden" | "quota_exceeded" | "not_found" | "template_not_found" | "method_not_allowed" | "too_slow" | "name_taken" | "wrong_state" | "key_reused" | "too_large" | "command_not_found" | "command_not_executable" | "failed" | "too_many_requests" | "internal" | "bad_gateway" | "no_capacity" | "unreachable";

export interface Event {
  /** Its time, in microseconds since the Unix epoch. Each is above the one before. */
  id: number;
  name: string | null;
  sandbox: string | null;
  /** A status, `removed`, `expired`, or `moved` to another server. After `gap`, some events are missing. */
  type: string;
}

export interface Exec {
  /** The program and its arguments. No shell is added. */
  command: string[];
  encoding?: unknown;
  env?: Record<string, string>;
  /** Whether its stdin stays open for more. That of a terminal always does. */
  interactive?: boolean;
  /** Written to it at its start. */
  stdin?: string | null;
  terminal?: Window | null;
  /** It is then killed, with all that it has started. */
  timeout_seconds?: number | null;
  user?: string | null;
  workdir?: string | null;
}

export interface ExecResult {
  exit: Exit;
  stderr: string;
  stdout: string;
  /** Whether either had more than its first 8 MiB. */
  truncated: boolean;
}

export interface Execution {
  error: CodeError | null;
  /** What it has displayed, and then the value of its last expression. */
  results: CodeResult[];
  stderr: string;
  stdout: string;
  timed_out: boolean;
  /** Whether a stream had more than 8 MiB, or the results more than 32 MiB. */
  truncated: boolean;
}

export interface Exit {
  /** Its status, or 128 plus the number of the signal that has ended it. */
  code: number;
  out_of_memory: boolean;
  seconds: number | null;
  timed_out: boolean;
}

/** After `overflow`, some changes are missing. */
export interface FileChange {
  path?: string;
  type: "created" | "written" | "removed" | "attributes" | "overflow";
}

export interface FileInfo {
  gid: number;
  /** In octal. */
  mode: string;
  /** In seconds since the Unix epoch. */
  modified: number;
  name: string;
  size: number;
  /** That of a link. */
  target: string | null;
  /** `file`, `folder`, `link` or `other`. */
  type: string;
  uid: number;
}

export interface Forking {
  /** By default 1. */
  count?: number | null;
  labels?: Record<string, string>;
  lifetime?: Lifetime;
  /** Several copies get `-1`, `-2` and so on after it. */
  name?: string | null;
}

export interface Forks {
  sandboxes: SandboxInfo[];
}

export interface GitClone {
  /** A branch or a tag. */
  branch?: string | null;
  /** By default all of the history. */
  depth?: number | null;
  /** For HTTP. It is sent to this URL alone, and is not stored. */
  password?: string | null;
  path: string;
  url: string;
  /** By default `x-access-token`. */
  username?: string | null;
}

export interface GitFile {
  path: string;
  renamed_from: string | null;
  /** Git's two letters, for the index and the work tree. `.` is unchanged, and `??` is untracked. */
  status: string;
}

export interface GitStatus {
  ahead: number;
  behind: number;
  /** It is null where HEAD is detached. */
  branch: string | null;
  /** It is null before the first commit. */
  commit: string | null;
  files: GitFile[];
  upstream: string | null;
}

export interface Growth {
  size_mib: number;
}

export interface Health {
  version: string;
}

export interface Image {
  /** As the image states it. */
  created: string | null;
  id: string;
  names: string[];
  /** How it asks to be run, with the keys of OCI's `config`. */
  settings: Record<string, unknown>;
  /** In bytes. */
  size: number;
}

export type Language = "python" | "javascript";

/** In each, zero is never. */
export interface Lifetime {
  /** So long after its last use, it sleeps until the next. */
  idle_seconds?: number;
  /** So long from now, it is removed even if it is in use. */
  remove_in_seconds?: number;
  /** So long from now it is put to sleep, once, even if it is in use. */
  sleep_in_seconds?: number;
  /** So long after its last use, it is removed with its disk. */
  ttl_seconds?: number;
}

export interface Loaded {
  images: Image[];
}

export interface Migration {
  /** The URL of one of this server's peers. */
  to: string;
  /** A token for that server, with the scope `manage`. */
  token: string;
}

export interface Move {
  from: string;
  /** Whether what is at `to` may be replaced. */
  replace?: boolean;
  to: string;
}

export interface Moved {
  /** How many bytes of RAM and disks were sent. */
  sent: number;
}

/** A whole egress policy. With no allowances of its own, it has all that the token does. */
export interface Network {
  allow_only?: string[];
  allow_private?: string[];
  deny?: string[];
  /** It reaches nothing, and looks up no name. */
  offline?: boolean;
}

export interface NewFolder {
  path: string;
}

export interface NewPreview {
  port: number;
  /** By default an hour. */
  seconds?: number | null;
}

/** It has one of `image`, `dockerfile`, `template` and `snapshot`. */
export interface NewSandbox {
  code_disks?: DiskMount[];
  /** The sandbox stops when this ends. By default it idles, and does not run the image's own command. */
  command?: string[] | null;
  cpus?: number | null;
  disk_mib?: number | null;
  /** Its text. It has no files to copy. */
  dockerfile?: string | null;
  env?: Record<string, string>;
  /** In a cluster, it is saved to the store this often, and wakes from there if its node is lost. */
  failover_seconds?: number | null;
  /** It is pulled if it is missing. */
  image?: string | null;
  labels?: Record<string, string>;
  lifetime?: Lifetime;
  memory_mib?: number | null;
  name?: string | null;
  network?: Network | null;
  /** Variables that are in no listing, copy or log. */
  secrets?: Record<string, string>;
  shares?: SandboxShare[];
  snapshot?: string | null;
  template?: string | null;
  user?: string | null;
  volumes?: SandboxVolume[];
  workdir?: string | null;
}

export interface NewSnapshot {
  /** By default a random one. */
  name?: string | null;
}

export interface NewStack {
  /** The text of a Compose file. It can name no other file, and build nothing. */
  compose: string;
  env?: Record<string, string>;
  profiles?: string[];
  /** Answer only once each service is healthy. */
  wait?: boolean;
}

export interface NewVolume {
  /** A volume to clone, in place of a size. */
  from?: string | null;
  name: string;
  /** By default 64 GiB. Only what is written takes room. */
  size_mib?: number | null;
}

export interface PoolSize {
  size: number;
}

export interface PoolStatus {
  /** Why the last start has failed. */
  error: string | null;
  /** How many VMs are waiting. Only a server knows. */
  ready: number | null;
  size: number;
  template: string;
}

export interface Preview {
  expires: string;
  /** On any of the server's listeners. */
  path: string;
  /** It is null if the server has no preview domain. */
  subdomain_url: string | null;
  /** It is null if the server has no TCP listener. */
  url: string | null;
}

export interface ProcessInfo {
  command: string[];
  /** Why the server has lost touch with it. */
  error: string | null;
  exit: Exit | null;
  id: string;
  terminal: boolean;
}

/** The id of an event is the offset at which to carry on. */
export interface ProcessEvent {
  bytes?: number;
  data?: string;
  exit?: Exit;
  message?: string;
  process?: string;
  type: "started" | "stdout" | "stderr" | "gap" | "exit" | "error";
}

export interface Pull {
  /** Ask the registry only if the image is missing. */
  if_missing?: boolean;
  image: string;
  password?: string | null;
  /** For this pull alone, like `password`. */
  username?: string | null;
}

export interface Pushed {
  /** How many bytes the store did not have yet. */
  sent: number;
}

export interface Removed {
  /** The image's id, unless it has other names. */
  deleted: string | null;
  untagged: string[];
}

export interface Rollback {
  snapshot: string;
}

export interface RolledBack {
  sandbox: SandboxInfo;
  /** A new snapshot, of what the rollback has replaced. */
  undo: string;
}

export interface SandboxInfo {
  code_disks: DiskMount[];
  cpus: number;
  created: string;
  disk_mib: number;
  /** What has gone wrong with the VM itself. */
  error: string | null;
  /** If it has stopped. */
  exit_code: number | null;
  failover_seconds: number | null;
  id: string;
  image: string;
  labels: Record<string, string>;
  lifetime: Lifetime;
  memory_mib: number;
  /** The server that it may have moved to. It does not run here until that is known. */
  moving_to: string | null;
  name: string;
  network: Network;
  /** The snapshot or the sandbox that it is a copy of. */
  origin: string | null;
  /** Why it is paused, if nobody has asked for that. */
  paused_because: string | null;
  /** `created`, `running`, `paused`, `asleep` or `stopped`. A cluster also lists `unreachable`. */
  status: string;
  volumes: SandboxVolume[];
}

export interface SandboxShare {
  path: string;
  read_only?: boolean;
  /** A path of the server, within a folder that the operator has listed, and with no link in it. */
  source: string;
}

export interface SandboxVolume {
  /** It is made if it is missing. Without a name, it is the sandbox's own, and goes with it. */
  name?: string | null;
  path: string;
  read_only?: boolean;
}

/** One that is null is removed. */
export type SecretChanges = Record<string, string | null>;

export interface SecretNames {
  names: string[];
}

export interface Signal {
  /** A name such as `TERM`, or a number. */
  signal: string;
}

export interface Snapshot {
  created: string;
  has_memory: boolean;
  name: string;
  /** The name of the one that was saved. */
  sandbox: string | null;
  /** In bytes. */
  size: number;
}

export interface Stack {
  members: StackMember[];
  name: string;
  /** What in the request has had no effect. */
  warnings: string[];
}

export interface StackFork {
  name: string;
}

export interface StackMember {
  health: string | null;
  number: number;
  /** Its id. */
  sandbox: string;
  service: string;
  status: string;
}

export interface StorePull {
  kind: "snapshot" | "volume";
  /** Whether to answer at once, and fetch its pages as sandboxes need them. */
  lazy?: boolean | null;
  /** Its name on this server. By default the same. */
  name?: string | null;
  stored_name: string;
}

export interface StorePush {
  kind: "snapshot" | "volume";
  name: string;
  /** Whether to replace what the store has under that name. */
  replace?: boolean | null;
  /** Its name in the store. By default the same. */
  stored_name?: string | null;
}

export interface Tag {
  name: string;
}

export interface Template {
  /** In seconds since the Unix epoch. */
  created: number;
  definition: Definition;
  /** Of its image's content and the rest of its definition. */
  hash: string;
  name: string;
  snapshot: string;
}

export interface Upload {
  id: string;
}

export interface Volume {
  created: string;
  name: string;
  /** The names of those that mount it. */
  sandboxes: string[];
  size_mib: number;
  /** In bytes, on the host. */
  used: number;
  writer: string | null;
}

export interface Window {
  columns: number;
  rows: number;
}
