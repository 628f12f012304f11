package firesteel

import (
	"context"
	"fmt"
	"net/url"
)

// Sandbox is one VM.
type Sandbox struct {
	// SandboxInfo is as of its creation, or of the last Refresh, Update, Sleep or Rollback.
	SandboxInfo
	client *Client
	path   string
}

func (s *Sandbox) renew(ctx context.Context, r request) error {
	info, err := call[SandboxInfo](ctx, s.client, r)
	if err == nil {
		s.SandboxInfo = info
	}
	return err
}

// Delete removes it with its disk.
func (s *Sandbox) Delete(ctx context.Context) error {
	return s.client.do(ctx, request{"DELETE", s.path, nil, nil})
}

// Refresh reads its fields again.
func (s *Sandbox) Refresh(ctx context.Context) error {
	return s.renew(ctx, request{"GET", s.path, nil, nil})
}

// Update resizes it, or changes its policy, code disks, labels, variables or lifetime.
func (s *Sandbox) Update(ctx context.Context, change Change) error {
	return s.renew(ctx, request{"PATCH", s.path, nil, change})
}

// Sleep saves it to the disk and frees its memory. Its next use wakes it.
func (s *Sandbox) Sleep(ctx context.Context) error {
	return s.renew(ctx, request{"POST", s.path + "/sleep", nil, nil})
}

// RunCode runs code in a session that keeps its variables. What the code raises is the result's Error.
func (s *Sandbox) RunCode(ctx context.Context, code Code) (Execution, error) {
	execution, err := call[Execution](ctx, s.client, request{"POST", s.path + "/code", nil, code})
	if execution.TimedOut {
		err = fmt.Errorf("the code has %w", ErrTimeout)
	}
	return execution, err
}

// EndSession frees the memory of a session. The usual one is named "default".
func (s *Sandbox) EndSession(ctx context.Context, language Language, name string) error {
	return s.client.do(ctx, request{"DELETE", s.path + "/sessions/" + url.PathEscape(language+"-"+name), nil, nil})
}

// SetSecrets sets secrets for later processes, or removes those that are nil. It gives the names of all.
func (s *Sandbox) SetSecrets(ctx context.Context, changes SecretChanges) ([]string, error) {
	all, err := call[SecretNames](ctx, s.client, request{"PATCH", s.path + "/secrets", nil, changes})
	return all.Names, err
}

// Snapshot saves its memory and its disk, under a random name if that is empty. It carries on.
func (s *Sandbox) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	return call[Snapshot](ctx, s.client, request{"POST", s.path + "/snapshots", nil, NewSnapshot{name}})
}

// Rollback gives the name of a new snapshot, of what it has replaced.
func (s *Sandbox) Rollback(ctx context.Context, snapshot string) (string, error) {
	done, err := call[RolledBack](ctx, s.client, request{"POST", s.path + "/rollback", nil, Rollback{snapshot}})
	if err == nil {
		s.SandboxInfo = done.Sandbox
	}
	return done.Undo, err
}

// Fork starts running copies of it: all of them, or none.
func (s *Sandbox) Fork(ctx context.Context, forking Forking) ([]*Sandbox, error) {
	forks, err := call[Forks](ctx, s.client, request{"POST", s.path + "/fork", nil, forking})
	return s.client.sandboxes(forks.Sandboxes, err)
}

// AttachDisk mounts a code disk, in place of any that is at its path.
func (s *Sandbox) AttachDisk(ctx context.Context, mount DiskMount) error {
	return s.Update(ctx, Change{CodeDisks: []DiskMount{mount}})
}

// Preview makes a URL by which anyone who has it reaches a port.
func (s *Sandbox) Preview(ctx context.Context, wish NewPreview) (Preview, error) {
	return call[Preview](ctx, s.client, request{"POST", s.path + "/previews", nil, wish})
}
