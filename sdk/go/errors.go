package firesteel

import (
	"errors"
	"fmt"
	"strings"
)

// These are for errors.Is.
var (
	// ErrNotFound says that there is no such sandbox, file, process, snapshot or template.
	ErrNotFound         = errors.New("not found")
	ErrTemplateNotFound = errors.New("template not found")
	// ErrCapacity says that the token's quota is used up, or that the host has no room.
	ErrCapacity = errors.New("no capacity")
	// ErrUnreachable says that the server cannot be reached, or that the connection has been lost.
	ErrUnreachable = errors.New("cannot reach the server")
	// ErrTimeout says that a command, a piece of code or the call's context has run out of time.
	ErrTimeout = errors.New("timed out")
	// ErrExit says that a command has ended with a code other than 0. Its error is an *ExitError.
	ErrExit = errors.New("the command has failed")
)

// Error makes the server's refusal an error, for errors.As.
func (e *ErrorInfo) Error() string { return e.Message }

// Is tells its kind.
func (e *ErrorInfo) Is(kind error) bool {
	switch e.Code {
	case "not_found":
		return kind == ErrNotFound
	case "template_not_found":
		return kind == ErrNotFound || kind == ErrTemplateNotFound
	case "quota_exceeded", "no_capacity", "too_many_requests":
		return kind == ErrCapacity
	}
	return false
}

// ExitError has the result of a command that has ended with a code other than 0.
type ExitError struct{ ExecResult }

func (e *ExitError) Error() string {
	said := strings.TrimSpace(e.Stderr)
	if len(said) > 1000 {
		said = strings.ToValidUTF8(said[len(said)-1000:], "")
	}
	return strings.TrimSuffix(fmt.Sprintf("the command has ended with code %d: %s", e.Exit.Code, said), ": ")
}

// Is tells its kind.
func (e *ExitError) Is(kind error) bool { return kind == ErrExit }

// failure is an error of one of our kinds, with another as its cause.
type failure struct{ kind, cause error }

func (e failure) Error() string      { return fmt.Sprintf("%v: %v", e.kind, e.cause) }
func (e failure) Is(kind error) bool { return kind == e.kind }
func (e failure) Unwrap() error      { return e.cause }
