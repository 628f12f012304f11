package firesteel

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"strings"
)

// Shell is a script for `sh -c`.
func Shell(script string) Exec { return Exec{Command: []string{"sh", "-c", script}} }

func conclude(result ExecResult, err error) (ExecResult, error) {
	switch {
	case err != nil:
	case result.Exit.TimedOut:
		err = fmt.Errorf("the command has %w", ErrTimeout)
	case result.Exit.Code != 0:
		err = &ExitError{result}
	}
	return result, err
}

// Exec runs a command and waits for it. The result is valid with ErrExit too. Cancelling ctx kills it.
func (s *Sandbox) Exec(ctx context.Context, command Exec) (ExecResult, error) {
	return conclude(call[ExecResult](ctx, s.client, request{"POST", s.path + "/exec", nil, command}))
}

// Stream is like Exec, and writes the output as it comes.
func (s *Sandbox) Stream(ctx context.Context, command Exec, stdout, stderr io.Writer) (ExecResult, error) {
	process := Process{client: s.client}
	return conclude(process.follow(ctx, request{"POST", s.path + "/exec/stream", nil, command}, stdout, stderr))
}

// Spawn starts a command in the background. It can be written to if it is Interactive or has a Terminal.
func (s *Sandbox) Spawn(ctx context.Context, command Exec) (*Process, error) {
	info, err := call[ProcessInfo](ctx, s.client, request{"POST", s.path + "/processes", nil, command})
	if err != nil {
		return nil, err
	}
	return s.Process(info.ID), nil
}

// Process joins a command that Spawn has started.
func (s *Sandbox) Process(id string) *Process {
	return &Process{ID: id, client: s.client, path: s.path + "/processes/" + url.PathEscape(id)}
}

// Processes lists those that the server has started.
func (s *Sandbox) Processes(ctx context.Context) ([]ProcessInfo, error) {
	return items[ProcessInfo](ctx, s.client, s.path+"/processes", url.Values{})
}

// Process is a command in the background. The server keeps the last 1 MiB of its output.
type Process struct {
	ID           string
	client       *Client
	path, offset string
}

func (p *Process) follow(ctx context.Context, r request, stdout, stderr io.Writer) (result ExecResult, err error) {
	writers, hasEnded := map[string]io.Writer{"stdout": stdout, "stderr": stderr}, false
	err = p.client.events(ctx, r, func(id string, event ProcessEvent) (err error) {
		switch event.Type {
		case "stdout", "stderr":
			if writer := writers[event.Type]; writer != nil {
				_, err = io.Copy(writer, base64.NewDecoder(base64.StdEncoding, strings.NewReader(event.Data)))
			}
			p.offset = id
		case "gap":
			result.Truncated = true
		case "exit":
			result.Exit, hasEnded = event.Exit, true
		case "error":
			err = errors.New(event.Message)
		}
		return err
	})
	if err == nil && !hasEnded {
		err = failure{ErrUnreachable, io.ErrUnexpectedEOF}
	}
	return result, err
}

// Output writes what it writes until it ends, from where the last such call stopped. A nil writer drops its stream.
func (p *Process) Output(ctx context.Context, stdout, stderr io.Writer) (ExecResult, error) {
	return conclude(p.follow(ctx, p.rest(), stdout, stderr))
}

func (p *Process) rest() request {
	return request{"GET", p.path + "/output", url.Values{"after": {or(p.offset, "0")}}, nil}
}

// Wait gives a result with the output that Output has not written.
func (p *Process) Wait(ctx context.Context) (ExecResult, error) {
	var stdout, stderr strings.Builder
	result, err := p.follow(ctx, p.rest(), &stdout, &stderr)
	result.Stdout, result.Stderr = stdout.String(), stderr.String()
	return conclude(result, err)
}

// Write writes to its stdin or its terminal, and then closes that if asked to.
func (p *Process) Write(ctx context.Context, data []byte, close bool) error {
	return p.client.do(ctx, request{"POST", p.path + "/stdin", url.Values{"close": {strconv.FormatBool(close)}}, data})
}

// Signal sends it one such as TERM.
func (p *Process) Signal(ctx context.Context, name string) error {
	return p.client.do(ctx, request{"POST", p.path + "/signal", nil, Signal{name}})
}

// Resize changes the size of its terminal.
func (p *Process) Resize(ctx context.Context, size Window) error {
	return p.client.do(ctx, request{"POST", p.path + "/resize", nil, size})
}

// Kill ends it and all that it has started, and forgets its output.
func (p *Process) Kill(ctx context.Context) error {
	return p.client.do(ctx, request{"DELETE", p.path, nil, nil})
}
