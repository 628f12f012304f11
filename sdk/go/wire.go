// Code generated from the OpenAPI document by `make docs`. DO NOT EDIT.

package firesteel

// Each step has a number, and several may run at once.
type BuildEvent struct {
	Error ErrorInfo `json:"error,omitempty"`

	Image Image `json:"image,omitempty"`

	Step int64 `json:"step,omitempty"`

	Text string `json:"text,omitempty"`

	Title string `json:"title,omitempty"`

	Type string `json:"type"`
}

type BuildRequest struct {
	Args map[string]string `json:"args,omitempty"`

	// The id of an upload.
	Context string `json:"context,omitempty"`

	// Its text. By default it is the context's.
	Dockerfile string `json:"dockerfile,omitempty"`

	// Its path in the context, in place of that.
	File string `json:"file,omitempty"`

	// `URL[#REF[:FOLDER]]`, in place of that.
	Git string `json:"git,omitempty"`

	Labels map[string]string `json:"labels,omitempty"`

	NoCache bool `json:"no_cache,omitempty"`

	// No RUN has a network.
	Offline bool `json:"offline,omitempty"`

	Pull bool `json:"pull,omitempty"`

	// For `RUN --mount=type=secret`. `GIT_AUTH_TOKEN` is for the clone too.
	Secrets map[string]string `json:"secrets,omitempty"`

	Tags []string `json:"tags,omitempty"`

	Target string `json:"target,omitempty"`
}

// What it does not name stays.
type Change struct {
	// Each is attached, or takes the place of the one at its path.
	CodeDisks []DiskMount `json:"code_disks,omitempty"`

	CPUs int64 `json:"cpus,omitempty"`

	// The paths of code disks.
	Detach []string `json:"detach,omitempty"`

	Env map[string]string `json:"env,omitempty"`

	// Laid over those that it has, like `env`.
	Labels map[string]string `json:"labels,omitempty"`

	Lifetime *Lifetime `json:"lifetime,omitempty"`

	MemoryMiB int64 `json:"memory_mib,omitempty"`

	Network *Network `json:"network,omitempty"`
}

type Chmod struct {
	// In octal.
	Mode string `json:"mode"`

	Path string `json:"path"`
}

type Code struct {
	Code string `json:"code"`

	// For this code alone.
	Env map[string]string `json:"env,omitempty"`

	Language Language `json:"language,omitempty"`

	// Each name has variables of its own. By default it is `default`.
	Session string `json:"session,omitempty"`

	// It is then interrupted. If it has not stopped 5 seconds later, its session is ended.
	TimeoutSeconds float64 `json:"timeout_seconds,omitempty"`
}

type CodeError struct {
	Name string `json:"name"`

	Traceback string `json:"traceback"`

	Value string `json:"value"`
}

// A value, in each form that it has. Images are in Base64.
type CodeResult struct {
	HTML string `json:"html"`

	// Whether it is that of the last expression, and not one that was displayed.
	IsMainResult bool `json:"is_main_result"`

	JPEG string `json:"jpeg"`

	// For a list, a dictionary or a plain object.
	JSON any `json:"json"`

	Latex string `json:"latex"`

	Markdown string `json:"markdown"`

	PNG string `json:"png"`

	SVG string `json:"svg"`

	Text string `json:"text"`
}

type CodeSession struct {
	// Its language, a hyphen and its name.
	ID string `json:"id"`

	Language Language `json:"language"`

	Workdir string `json:"workdir"`
}

// Without an `image` or a `dockerfile`, the rest is laid over a ready-made definition.
type Definition struct {
	CPUs int64 `json:"cpus,omitempty"`

	// Its text. It has no files to copy.
	Dockerfile string `json:"dockerfile,omitempty"`

	Env map[string]string `json:"env,omitempty"`

	// A ready-made definition, such as `python` or `node`. By default it is the template's own name.
	From string `json:"from,omitempty"`

	Image string `json:"image,omitempty"`

	MemoryMiB int64 `json:"memory_mib,omitempty"`

	// A shell command, tried until it succeeds.
	Ready string `json:"ready,omitempty"`

	// How long `ready` may take to succeed. By default 120.
	ReadySeconds int64 `json:"ready_seconds,omitempty"`

	// Shell commands, run in order as the image's user. Only their files are kept.
	Setup []string `json:"setup,omitempty"`

	// A shell command, which is then running in every sandbox.
	Start string `json:"start,omitempty"`

	// For `start`, `ready` and all later processes.
	User string `json:"user,omitempty"`

	Workdir string `json:"workdir,omitempty"`
}

type DiskMount struct {
	// As `POST /v1/disks` has given it.
	Disk string `json:"disk"`

	Path string `json:"path"`

	Writable bool `json:"writable,omitempty"`
}

type ErrorInfo struct {
	Code ErrorCode `json:"code"`

	Message string `json:"message"`

	// Whether the same request may succeed if it is sent again soon.
	Retryable bool `json:"retryable"`
}

type ErrorCode = string

type Event struct {
	// Its time, in microseconds since the Unix epoch. Each is above the one before.
	ID int64 `json:"id"`

	Name string `json:"name"`

	Sandbox string `json:"sandbox"`

	// A status, `removed`, `expired`, or `moved` to another server. After `gap`, some events are missing.
	Type string `json:"type"`
}

type Exec struct {
	// The program and its arguments. No shell is added.
	Command []string `json:"command"`

	Encoding any `json:"encoding,omitempty"`

	Env map[string]string `json:"env,omitempty"`

	// Whether its stdin stays open for more. That of a terminal always does.
	Interactive bool `json:"interactive,omitempty"`

	// Written to it at its start.
	Stdin string `json:"stdin,omitempty"`

	Terminal *Window `json:"terminal,omitempty"`

	// It is then killed, with all that it has started.
	TimeoutSeconds float64 `json:"timeout_seconds,omitempty"`

	User string `json:"user,omitempty"`

	Workdir string `json:"workdir,omitempty"`
}

type ExecResult struct {
	Exit Exit `json:"exit"`

	Stderr string `json:"stderr"`

	Stdout string `json:"stdout"`

	// Whether either had more than its first 8 MiB.
	Truncated bool `json:"truncated"`
}

type Execution struct {
	Error *CodeError `json:"error"`

	// What it has displayed, and then the value of its last expression.
	Results []CodeResult `json:"results"`

	Stderr string `json:"stderr"`

	Stdout string `json:"stdout"`

	TimedOut bool `json:"timed_out"`

	// Whether a stream had more than 8 MiB, or the results more than 32 MiB.
	Truncated bool `json:"truncated"`
}

type Exit struct {
	// Its status, or 128 plus the number of the signal that has ended it.
	Code int64 `json:"code"`

	OutOfMemory bool `json:"out_of_memory"`

	Seconds *float64 `json:"seconds"`

	TimedOut bool `json:"timed_out"`
}

// After `overflow`, some changes are missing.
type FileChange struct {
	Path string `json:"path,omitempty"`

	Type string `json:"type"`
}

type FileInfo struct {
	GID int64 `json:"gid"`

	// In octal.
	Mode string `json:"mode"`

	// In seconds since the Unix epoch.
	Modified int64 `json:"modified"`

	Name string `json:"name"`

	Size int64 `json:"size"`

	// That of a link.
	Target string `json:"target"`

	// `file`, `folder`, `link` or `other`.
	Type string `json:"type"`

	UID int64 `json:"uid"`
}

type Forking struct {
	// By default 1.
	Count int64 `json:"count,omitempty"`

	Labels map[string]string `json:"labels,omitempty"`

	Lifetime Lifetime `json:"lifetime,omitempty"`

	// Several copies get `-1`, `-2` and so on after it.
	Name string `json:"name,omitempty"`
}

type Forks struct {
	Sandboxes []SandboxInfo `json:"sandboxes"`
}

type GitClone struct {
	// A branch or a tag.
	Branch string `json:"branch,omitempty"`

	// By default all of the history.
	Depth int64 `json:"depth,omitempty"`

	// For HTTP. It is sent to this URL alone, and is not stored.
	Password string `json:"password,omitempty"`

	Path string `json:"path"`

	URL string `json:"url"`

	// By default `x-access-token`.
	Username string `json:"username,omitempty"`
}

type GitFile struct {
	Path string `json:"path"`

	RenamedFrom string `json:"renamed_from"`

	// Git's two letters, for the index and the work tree. `.` is unchanged, and `??` is untracked.
	Status string `json:"status"`
}

type GitStatus struct {
	Ahead int64 `json:"ahead"`

	Behind int64 `json:"behind"`

	// It is null where HEAD is detached.
	Branch string `json:"branch"`

	// It is null before the first commit.
	Commit string `json:"commit"`

	Files []GitFile `json:"files"`

	Upstream string `json:"upstream"`
}

type Growth struct {
	SizeMiB int64 `json:"size_mib"`
}

type Health struct {
	Version string `json:"version"`
}

type Image struct {
	// As the image states it.
	Created string `json:"created"`

	ID string `json:"id"`

	Names []string `json:"names"`

	// How it asks to be run, with the keys of OCI's `config`.
	Settings map[string]any `json:"settings"`

	// In bytes.
	Size int64 `json:"size"`
}

type Language = string

// In each, zero is never.
type Lifetime struct {
	// So long after its last use, it sleeps until the next.
	IdleSeconds int64 `json:"idle_seconds,omitempty"`

	// So long from now, it is removed even if it is in use.
	RemoveInSeconds int64 `json:"remove_in_seconds,omitempty"`

	// So long from now it is put to sleep, once, even if it is in use.
	SleepInSeconds int64 `json:"sleep_in_seconds,omitempty"`

	// So long after its last use, it is removed with its disk.
	TTLSeconds int64 `json:"ttl_seconds,omitempty"`
}

type Loaded struct {
	Images []Image `json:"images"`
}

type Migration struct {
	// The URL of one of this server's peers.
	To string `json:"to"`

	// A token for that server, with the scope `manage`.
	Token string `json:"token"`
}

type Move struct {
	From string `json:"from"`

	// Whether what is at `to` may be replaced.
	Replace bool `json:"replace,omitempty"`

	To string `json:"to"`
}

type Moved struct {
	// How many bytes of RAM and disks were sent.
	Sent int64 `json:"sent"`
}

// A whole egress policy. With no allowances of its own, it has all that the token does.
type Network struct {
	AllowOnly []string `json:"allow_only,omitempty"`

	AllowPrivate []string `json:"allow_private,omitempty"`

	Deny []string `json:"deny,omitempty"`

	// It reaches nothing, and looks up no name.
	Offline bool `json:"offline,omitempty"`
}

type NewFolder struct {
	Path string `json:"path"`
}

type NewPreview struct {
	Port int64 `json:"port"`

	// By default an hour.
	Seconds int64 `json:"seconds,omitempty"`
}

// It has one of `image`, `dockerfile`, `template` and `snapshot`.
type NewSandbox struct {
	CodeDisks []DiskMount `json:"code_disks,omitempty"`

	// The sandbox stops when this ends. By default it idles, and does not run the image's own command.
	Command []string `json:"command,omitempty"`

	CPUs int64 `json:"cpus,omitempty"`

	DiskMiB int64 `json:"disk_mib,omitempty"`

	// Its text. It has no files to copy.
	Dockerfile string `json:"dockerfile,omitempty"`

	Env map[string]string `json:"env,omitempty"`

	// In a cluster, it is saved to the store this often, and wakes from there if its node is lost.
	FailoverSeconds int64 `json:"failover_seconds,omitempty"`

	// It is pulled if it is missing.
	Image string `json:"image,omitempty"`

	Labels map[string]string `json:"labels,omitempty"`

	Lifetime Lifetime `json:"lifetime,omitempty"`

	MemoryMiB int64 `json:"memory_mib,omitempty"`

	Name string `json:"name,omitempty"`

	Network *Network `json:"network,omitempty"`

	// Variables that are in no listing, copy or log.
	Secrets map[string]string `json:"secrets,omitempty"`

	Shares []SandboxShare `json:"shares,omitempty"`

	Snapshot string `json:"snapshot,omitempty"`

	Template string `json:"template,omitempty"`

	User string `json:"user,omitempty"`

	Volumes []SandboxVolume `json:"volumes,omitempty"`

	Workdir string `json:"workdir,omitempty"`
}

type NewSnapshot struct {
	// By default a random one.
	Name string `json:"name,omitempty"`
}

type NewStack struct {
	// The text of a Compose file. It can name no other file, and build nothing.
	Compose string `json:"compose"`

	Env map[string]string `json:"env,omitempty"`

	Profiles []string `json:"profiles,omitempty"`

	// Answer only once each service is healthy.
	Wait bool `json:"wait,omitempty"`
}

type NewVolume struct {
	// A volume to clone, in place of a size.
	From string `json:"from,omitempty"`

	Name string `json:"name"`

	// By default 64 GiB. Only what is written takes room.
	SizeMiB int64 `json:"size_mib,omitempty"`
}

type PoolSize struct {
	Size int64 `json:"size"`
}

type PoolStatus struct {
	// Why the last start has failed.
	Error string `json:"error"`

	// How many VMs are waiting. Only a server knows.
	Ready *int64 `json:"ready"`

	Size int64 `json:"size"`

	Template string `json:"template"`
}

type Preview struct {
	Expires string `json:"expires"`

	// On any of the server's listeners.
	Path string `json:"path"`

	// It is null if the server has no preview domain.
	SubdomainURL string `json:"subdomain_url"`

	// It is null if the server has no TCP listener.
	URL string `json:"url"`
}

type ProcessInfo struct {
	Command []string `json:"command"`

	// Why the server has lost touch with it.
	Error string `json:"error"`

	Exit *Exit `json:"exit"`

	ID string `json:"id"`

	Terminal bool `json:"terminal"`
}

// The id of an event is the offset at which to carry on.
type ProcessEvent struct {
	Bytes int64 `json:"bytes,omitempty"`

	Data string `json:"data,omitempty"`

	Exit Exit `json:"exit,omitempty"`

	Message string `json:"message,omitempty"`

	Process string `json:"process,omitempty"`

	Type string `json:"type"`
}

type Pull struct {
	// Ask the registry only if the image is missing.
	IfMissing bool `json:"if_missing,omitempty"`

	Image string `json:"image"`

	Password string `json:"password,omitempty"`

	// For this pull alone, like `password`.
	Username string `json:"username,omitempty"`
}

type Pushed struct {
	// How many bytes the store did not have yet.
	Sent int64 `json:"sent"`
}

type Removed struct {
	// The image's id, unless it has other names.
	Deleted string `json:"deleted"`

	Untagged []string `json:"untagged"`
}

type Rollback struct {
	Snapshot string `json:"snapshot"`
}

type RolledBack struct {
	Sandbox SandboxInfo `json:"sandbox"`

	// A new snapshot, of what the rollback has replaced.
	Undo string `json:"undo"`
}

type SandboxInfo struct {
	CodeDisks []DiskMount `json:"code_disks"`

	CPUs int64 `json:"cpus"`

	Created string `json:"created"`

	DiskMiB int64 `json:"disk_mib"`

	// What has gone wrong with the VM itself.
	Error string `json:"error"`

	// If it has stopped.
	ExitCode *int64 `json:"exit_code"`

	FailoverSeconds *int64 `json:"failover_seconds"`

	ID string `json:"id"`

	Image string `json:"image"`

	Labels map[string]string `json:"labels"`

	Lifetime Lifetime `json:"lifetime"`

	MemoryMiB int64 `json:"memory_mib"`

	// The server that it may have moved to. It does not run here until that is known.
	MovingTo string `json:"moving_to"`

	Name string `json:"name"`

	Network Network `json:"network"`

	// The snapshot or the sandbox that it is a copy of.
	Origin string `json:"origin"`

	// Why it is paused, if nobody has asked for that.
	PausedBecause string `json:"paused_because"`

	// `created`, `running`, `paused`, `asleep` or `stopped`. A cluster also lists `unreachable`.
	Status string `json:"status"`

	Volumes []SandboxVolume `json:"volumes"`
}

type SandboxShare struct {
	Path string `json:"path"`

	ReadOnly bool `json:"read_only,omitempty"`

	// A path of the server, within a folder that the operator has listed, and with no link in it.
	Source string `json:"source"`
}

type SandboxVolume struct {
	// It is made if it is missing. Without a name, it is the sandbox's own, and goes with it.
	Name string `json:"name,omitempty"`

	Path string `json:"path"`

	ReadOnly bool `json:"read_only,omitempty"`
}

// One that is null is removed.
type SecretChanges = map[string]*string

type SecretNames struct {
	Names []string `json:"names"`
}

type Signal struct {
	// A name such as `TERM`, or a number.
	Signal string `json:"signal"`
}

type Snapshot struct {
	Created string `json:"created"`

	HasMemory bool `json:"has_memory"`

	Name string `json:"name"`

	// The name of the one that was saved.
	Sandbox string `json:"sandbox"`

	// In bytes.
	Size int64 `json:"size"`
}

type Stack struct {
	Members []StackMember `json:"members"`

	Name string `json:"name"`

	// What in the request has had no effect.
	Warnings []string `json:"warnings"`
}

type StackFork struct {
	Name string `json:"name"`
}

type StackMember struct {
	Health string `json:"health"`

	Number int64 `json:"number"`

	// Its id.
	Sandbox string `json:"sandbox"`

	Service string `json:"service"`

	Status string `json:"status"`
}

type StorePull struct {
	Kind string `json:"kind"`

	// Whether to answer at once, and fetch its pages as sandboxes need them.
	Lazy bool `json:"lazy,omitempty"`

	// Its name on this server. By default the same.
	Name string `json:"name,omitempty"`

	StoredName string `json:"stored_name"`
}

type StorePush struct {
	Kind string `json:"kind"`

	Name string `json:"name"`

	// Whether to replace what the store has under that name.
	Replace bool `json:"replace,omitempty"`

	// Its name in the store. By default the same.
	StoredName string `json:"stored_name,omitempty"`
}

type Tag struct {
	Name string `json:"name"`
}

type Template struct {
	// In seconds since the Unix epoch.
	Created int64 `json:"created"`

	Definition Definition `json:"definition"`

	// Of its image's content and the rest of its definition.
	Hash string `json:"hash"`

	Name string `json:"name"`

	Snapshot string `json:"snapshot"`
}

type Upload struct {
	ID string `json:"id"`
}

type Volume struct {
	Created string `json:"created"`

	Name string `json:"name"`

	// The names of those that mount it.
	Sandboxes []string `json:"sandboxes"`

	SizeMiB int64 `json:"size_mib"`

	// In bytes, on the host.
	Used int64 `json:"used"`

	Writer string `json:"writer"`
}

type Window struct {
	Columns int64 `json:"columns"`

	Rows int64 `json:"rows"`
}
