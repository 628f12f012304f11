// This prints sdk/scenario.txt.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"firesteel"
)

const git = "git init -qb main /repo; cd /repo; git -c user.name=a -c user.email=a@b commit -qm a --allow-empty"

var (
	ctx    = context.Background()
	client = must(firesteel.NewClient(firesteel.Settings{Host: os.Args[1], Token: os.Args[2]}))
	image  = os.Args[3]
	sh     = firesteel.Shell
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func failure[T any](_ T, err error) error { return err }

func say(name string, values ...any) {
	fmt.Println(name+":", strings.Join(strings.Fields(fmt.Sprintln(values...)), " "))
}

func eventually(isSo func() bool) bool {
	for tries := 0; tries < 1000 && !isSo(); tries++ {
		time.Sleep(200 * time.Millisecond)
	}
	return isSo()
}

func write(box *firesteel.Sandbox, path, text string) {
	must(box.WriteFile(ctx, path, strings.NewReader(text), 0))
}

func read(box *firesteel.Sandbox, path string) string { return string(must(box.ReadFile(ctx, path))) }

// firstOnly cancels its context once it has something.
type firstOnly struct {
	text   strings.Builder
	cancel func()
}

func (w *firstOnly) Write(data []byte) (int, error) {
	defer w.cancel()
	return w.text.Write(data)
}

func commands(box *firesteel.Sandbox) {
	result := must(box.Exec(ctx, sh("echo out; echo err >&2")))
	say("exec", result.Exit.Code, result.Stdout, result.Stderr)
	say("arguments", must(box.Exec(ctx, firesteel.Exec{Command: []string{"echo", "a b", "$HOME"}})).Stdout)
	command := sh("echo $A; pwd; whoami; cat")
	command.Env, command.Workdir, command.User, command.Stdin = map[string]string{"A": "yes"}, "/tmp", "nobody", "given"
	say("options", must(box.Exec(ctx, command)).Stdout)
	var stdout, stderr strings.Builder
	must(box.Stream(ctx, sh("echo one; echo two >&2"), &stdout, &stderr))
	say("stream", &stdout, &stderr)
	upper := must(box.Spawn(ctx, firesteel.Exec{Command: []string{"tr", "a-z", "A-Z"}, Interactive: true}))
	check(upper.Write(ctx, []byte("hello"), true))
	say("background", must(box.Process(upper.ID).Wait(ctx)).Stdout, len(must(box.Processes(ctx))))
	sleeper := must(box.Spawn(ctx, firesteel.Exec{Command: []string{"sleep", "1000"}}))
	check(sleeper.Signal(ctx, "TERM"))
	result, _ = sleeper.Wait(ctx)
	say("signal", result.Exit.Code)
	command = sh("stty -echo; stty size; read a; stty size")
	command.Terminal = &firesteel.Window{Rows: 30, Columns: 100}
	shell := must(box.Spawn(ctx, command))
	brief, cancel := context.WithCancel(ctx)
	first := firstOnly{cancel: cancel}
	if err := failure(shell.Output(brief, &first, nil)); !errors.Is(err, context.Canceled) {
		panic(err)
	}
	check(shell.Resize(ctx, firesteel.Window{Rows: 40, Columns: 120}))
	check(shell.Write(ctx, []byte("\n"), false))
	say("terminal", first.text.String()+must(shell.Wait(ctx)).Stdout)
}

func files(box *firesteel.Sandbox) {
	content, path := bytes.Repeat([]byte{0, 128, 255}, 100000), "/work/a b&c?.bin"
	info := must(box.WriteFile(ctx, path, bytes.NewReader(content), 0o600))
	say("write", info.Mode, info.Size)
	say("read", read(box, path) == string(content))
	write(box, "/work/a.txt", "text")
	check(box.Move(ctx, firesteel.Move{From: "/work/a.txt", To: "/work/b.txt"}))
	check(box.MakeFolder(ctx, "/work/folder"))
	check(box.Remove(ctx, path, false))
	names := ""
	for _, entry := range must(box.ListFiles(ctx, "/work")) {
		names += entry.Name + " "
	}
	say("files", names, must(box.Stat(ctx, "/work/b.txt")).Type)
	must(box.Exec(ctx, sh(git)))
	branch := must(box.GitClone(ctx, firesteel.GitClone{URL: "/repo", Path: "/clone"})).Branch
	write(box, "/clone/new.txt", "")
	changed := must(box.GitStatus(ctx, "/clone")).Files[0]
	say("git", branch, changed.Path, changed.Status)
	secret := "hidden"
	say("secrets", must(box.SetSecrets(ctx, firesteel.SecretChanges{"KEY": &secret}))[0], must(box.Exec(ctx, sh("echo $KEY"))).Stdout)
}

func codeAndCopies(box *firesteel.Sandbox) {
	python := func(box *firesteel.Sandbox, code string) firesteel.Execution {
		return must(box.RunCode(ctx, firesteel.Code{Code: code}))
	}
	python(box, "x = 41")
	execution := python(box, "print('hello'); x + 1")
	say("python", execution.Results[0].Text, execution.Stdout)
	say("python error", python(box, "1 / 0").Error.Name)
	execution = must(box.RunCode(ctx, firesteel.Code{Code: "console.log('hello'); await 42", Language: "javascript"}))
	say("javascript", execution.Results[0].Text, execution.Stdout)
	check(box.EndSession(ctx, "javascript", "default"))
	write(box, "/state", "original")
	copies := must(box.Fork(ctx, firesteel.Forking{Count: 2}))
	write(copies[0], "/state", "copy")
	say("fork", len(copies), python(copies[1], "x + 1").Results[0].Text, read(box, "/state"))
	for _, one := range copies {
		check(one.Delete(ctx))
	}
	write(box, "/state", "before")
	name := must(box.Snapshot(ctx, "")).Name
	write(box, "/state", "after")
	undo, count := must(box.Rollback(ctx, name)), 0
	for _, snapshot := range must(client.Snapshots(ctx)) {
		if snapshot.Name == name || snapshot.Name == undo {
			check(client.DeleteSnapshot(ctx, snapshot.Name))
			count++
		}
	}
	say("rollback", read(box, "/state"), count)
}

func serving(box *firesteel.Sandbox) {
	folder := must(os.MkdirTemp("", "app"))
	check(os.WriteFile(folder+"/index.html", []byte("version one"), 0o644))
	check(box.AttachDisk(ctx, firesteel.DiskMount{Disk: must(client.CreateDisk(ctx, folder)), Path: "/app"}))
	if err := failure(client.CreateDisk(ctx, "/nothing")); !errors.Is(err, os.ErrNotExist) {
		panic(err)
	}
	say("disk", read(box, "/app/index.html"))
	must(box.Exec(ctx, sh("busybox httpd -p 8000 -h /app")))
	page := must(http.Get(must(box.Preview(ctx, firesteel.NewPreview{Port: 8000})).URL))
	say("preview", string(must(io.ReadAll(page.Body))))
	check(box.Sleep(ctx))
	check(box.Refresh(ctx))
	say("sleep", box.Status, must(box.Exec(ctx, sh("echo awake"))).Stdout)
}

func failures(box *firesteel.Sandbox) {
	var exit *firesteel.ExitError
	if err := failure(box.Exec(ctx, sh("echo reason >&2; exit 3"))); errors.Is(err, firesteel.ErrExit) && errors.As(err, &exit) {
		say("exit error", exit.Exit.Code, exit.Stderr)
	}
	slow := sh("echo partial; sleep 1000")
	slow.TimeoutSeconds = 5
	if result, err := box.Exec(ctx, slow); errors.Is(err, firesteel.ErrTimeout) {
		say("timeout error", result.Stdout)
	}
	say("not found error", errors.Is(failure(box.ReadFile(ctx, "/nothing")), firesteel.ErrNotFound))
	say("template error", errors.Is(failure(client.Create(ctx, firesteel.NewSandbox{Template: "nothing"})), firesteel.ErrTemplateNotFound))
	say("quota error", errors.Is(failure(client.Create(ctx, firesteel.NewSandbox{Image: image, MemoryMiB: 4096})), firesteel.ErrCapacity))
	nowhere := must(firesteel.NewClient(firesteel.Settings{Host: "unix:///nothing"}))
	say("unreachable error", errors.Is(failure(nowhere.Pools(ctx)), firesteel.ErrUnreachable))
	brief, cancel := context.WithCancel(ctx)
	err := failure(box.Stream(brief, sh("echo a; sleep 1000"), &firstOnly{cancel: cancel}, nil))
	say("cancel", errors.Is(err, context.Canceled) && eventually(func() bool {
		for _, process := range must(box.Processes(ctx)) {
			if process.Exit == nil && process.Error == "" {
				return false
			}
		}
		return true
	}))
}

func main() {
	template := must(client.CreateTemplate(ctx, "scenario", firesteel.Definition{Image: image, MemoryMiB: 300}))
	say("template", template.Name, must(client.Templates(ctx))[0].Hash == template.Hash)
	size := must(client.SetPool(ctx, "scenario", 1)).Size
	say("pool", size, eventually(func() bool { return *must(client.Pools(ctx))[0].Ready == 1 }))
	box := must(client.Create(ctx, firesteel.NewSandbox{Template: "scenario", Labels: map[string]string{"by": "scenario"}}))
	check(client.DeletePool(ctx, "scenario"))
	say("created", box.Status, box.MemoryMiB, must(client.Sandboxes(ctx, "by=scenario"))[0].ID == must(client.Sandbox(ctx, box.ID)).ID)
	for _, part := range []func(*firesteel.Sandbox){commands, files, codeAndCopies, serving, failures} {
		part(box)
	}
	check(box.Delete(ctx))
	say("local server", len(must(must(firesteel.NewClient(firesteel.Settings{})).Pools(ctx))))
	check(client.DeleteTemplate(ctx, "scenario"))
	isGone := errors.Is(box.Refresh(ctx), firesteel.ErrNotFound)
	say("deleted", isGone, len(must(client.Sandboxes(ctx, ""))), len(must(client.Snapshots(ctx))), len(must(client.Templates(ctx))))
}
