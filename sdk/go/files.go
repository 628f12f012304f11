package firesteel

import (
	"context"
	"io"
	"io/fs"
	"net/url"
	"strconv"
)

func at(path string) url.Values { return url.Values{"path": {path}} }

// Open reads a file a piece at a time.
func (s *Sandbox) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return s.client.open(ctx, request{"GET", s.path + "/files", at(path), nil})
}

// ReadFile reads all of a file.
func (s *Sandbox) ReadFile(ctx context.Context, path string) ([]byte, error) {
	file, err := s.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// WriteFile makes the file's folders too. It appears only once it is whole. A mode of 0 keeps the one that it has, or is 0644.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content io.Reader, mode fs.FileMode) (FileInfo, error) {
	query := at(path)
	if mode != 0 {
		query.Set("mode", strconv.FormatUint(uint64(mode.Perm()), 8))
	}
	return call[FileInfo](ctx, s.client, request{"PUT", s.path + "/files", query, content})
}

// Stat does not follow a link.
func (s *Sandbox) Stat(ctx context.Context, path string) (FileInfo, error) {
	return call[FileInfo](ctx, s.client, request{"GET", s.path + "/files/stat", at(path), nil})
}

// ListFiles lists a folder.
func (s *Sandbox) ListFiles(ctx context.Context, path string) ([]FileInfo, error) {
	return items[FileInfo](ctx, s.client, s.path+"/files/list", at(path))
}

// MakeFolder makes those above it too.
func (s *Sandbox) MakeFolder(ctx context.Context, path string) error {
	return s.client.do(ctx, request{"POST", s.path + "/files/mkdir", nil, NewFolder{path}})
}

// Move moves a file or a folder.
func (s *Sandbox) Move(ctx context.Context, move Move) error {
	return s.client.do(ctx, request{"POST", s.path + "/files/move", nil, move})
}

// Remove removes a file, a link or a folder.
func (s *Sandbox) Remove(ctx context.Context, path string, recursive bool) error {
	query := url.Values{"path": {path}, "recursive": {strconv.FormatBool(recursive)}}
	return s.client.do(ctx, request{"DELETE", s.path + "/files", query, nil})
}

// GitClone needs git in the image.
func (s *Sandbox) GitClone(ctx context.Context, clone GitClone) (GitStatus, error) {
	return call[GitStatus](ctx, s.client, request{"POST", s.path + "/git/clone", nil, clone})
}

// GitStatus gives the branch of a repository, and its files that have changed.
func (s *Sandbox) GitStatus(ctx context.Context, path string) (GitStatus, error) {
	return call[GitStatus](ctx, s.client, request{"GET", s.path + "/git/status", at(path), nil})
}
