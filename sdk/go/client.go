// Package firesteel makes and uses sandboxes that are microVMs.
package firesteel

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// Client is a server. Goroutines can share it.
type Client struct {
	base, token string
	transport   *http.Transport
}

// Settings choose a server.
type Settings struct {
	// Host is by default FIRESTEEL_HOST, or else this user's own server.
	Host string
	// Token is by default FIRESTEEL_TOKEN.
	Token string
}

func or(first, second string) string {
	if first != "" {
		return first
	}
	return second
}

func usualHost() string {
	data := os.Getenv("XDG_DATA_HOME")
	if !filepath.IsAbs(data) {
		data = filepath.Join(os.Getenv("HOME"), ".local/share")
	}
	home := or(os.Getenv("FIRESTEEL_HOME"), filepath.Join(data, "firesteel"))
	return or(os.Getenv("FIRESTEEL_HOST"), "unix://"+filepath.Join(home, "server.sock"))
}

// NewClient connects only when it is first used.
func NewClient(settings Settings) (*Client, error) {
	host, dialer := or(settings.Host, usualHost()), net.Dialer{Timeout: 10 * time.Second}
	// The server closes a connection that has been idle for 10 seconds.
	transport := &http.Transport{DialContext: dialer.DialContext, IdleConnTimeout: 5 * time.Second, MaxIdleConnsPerHost: 64}
	switch scheme, path, _ := strings.Cut(host, "://"); scheme {
	case "http", "https":
	case "unix":
		host = "http://localhost"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", path)
		}
	default:
		return nil, fmt.Errorf("%q does not start with https://, http:// or unix://", host)
	}
	token := strings.TrimSpace(or(settings.Token, os.Getenv("FIRESTEEL_TOKEN")))
	return &Client{strings.TrimSuffix(host, "/") + "/v1/", token, transport}, nil
}

// Close closes its idle connections. Its sandboxes run on.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

func (c *Client) sandbox(info SandboxInfo, err error) (*Sandbox, error) {
	if err != nil {
		return nil, err
	}
	return &Sandbox{info, c, "sandboxes/" + info.ID}, nil
}

func (c *Client) sandboxes(infos []SandboxInfo, err error) (all []*Sandbox, _ error) {
	for _, info := range infos {
		one, _ := c.sandbox(info, nil)
		all = append(all, one)
	}
	return all, err
}

// Create starts a sandbox from one of Image, Dockerfile, Template and Snapshot.
func (c *Client) Create(ctx context.Context, wish NewSandbox) (*Sandbox, error) {
	return c.sandbox(call[SandboxInfo](ctx, c, request{"POST", "sandboxes", nil, wish}))
}

// Sandbox finds one by its id or its name.
func (c *Client) Sandbox(ctx context.Context, name string) (*Sandbox, error) {
	return c.sandbox(call[SandboxInfo](ctx, c, request{"GET", "sandboxes/" + url.PathEscape(name), nil, nil}))
}

// Sandboxes lists those with a label KEY or KEY=VALUE, or all if that is empty.
func (c *Client) Sandboxes(ctx context.Context, label string) ([]*Sandbox, error) {
	query := url.Values{}
	if label != "" {
		query.Set("label", label)
	}
	return c.sandboxes(items[SandboxInfo](ctx, c, "sandboxes", query))
}

// Snapshots lists all of them.
func (c *Client) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return items[Snapshot](ctx, c, "snapshots", url.Values{})
}

// DeleteSnapshot leaves the sandboxes that came from it.
func (c *Client) DeleteSnapshot(ctx context.Context, name string) error {
	return c.do(ctx, request{"DELETE", "snapshots/" + url.PathEscape(name), nil, nil})
}

func addToTar(archive *tar.Writer, folder, path string, info fs.FileInfo) error {
	link, _ := os.Readlink(path)
	header, err := tar.FileInfoHeader(info, link)
	if err != nil {
		return err
	}
	header.Name = filepath.ToSlash("./" + strings.TrimPrefix(path, folder))
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(archive, file)
	return err
}

// CreateDisk makes a code disk of a local folder, and gives its id.
func (c *Client) CreateDisk(ctx context.Context, folder string) (string, error) {
	folder, err := filepath.Abs(folder)
	if err != nil {
		return "", err
	}
	reader, writer := io.Pipe()
	defer reader.Close()
	go func() {
		archive, top := tar.NewWriter(writer), folder+string(filepath.Separator)
		err := filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			return addToTar(archive, top, path, info)
		})
		if err == nil {
			err = archive.Close()
		}
		writer.CloseWithError(err)
	}()
	disk, err := call[Upload](ctx, c, request{"POST", "disks", nil, reader})
	return disk.ID, err
}

// CreateTemplate builds nothing if one with the same inputs is there. An empty definition is a ready-made one.
func (c *Client) CreateTemplate(ctx context.Context, name string, definition Definition) (Template, error) {
	return call[Template](ctx, c, request{"PUT", "templates/" + url.PathEscape(name), nil, definition})
}

// Templates lists all of them.
func (c *Client) Templates(ctx context.Context) ([]Template, error) {
	return items[Template](ctx, c, "templates", url.Values{})
}

// DeleteTemplate deletes one that has no pool.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	return c.do(ctx, request{"DELETE", "templates/" + url.PathEscape(name), nil, nil})
}

// SetPool keeps so many VMs of a template waiting.
func (c *Client) SetPool(ctx context.Context, template string, size int64) (PoolStatus, error) {
	return call[PoolStatus](ctx, c, request{"PUT", "pools/" + url.PathEscape(template), nil, PoolSize{size}})
}

// Pools lists all of them.
func (c *Client) Pools(ctx context.Context) ([]PoolStatus, error) {
	return items[PoolStatus](ctx, c, "pools", url.Values{})
}

// DeletePool also deletes the VMs that are waiting in it.
func (c *Client) DeletePool(ctx context.Context, template string) error {
	return c.do(ctx, request{"DELETE", "pools/" + url.PathEscape(template), nil, nil})
}
