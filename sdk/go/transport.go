package firesteel

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

var pauses = []time.Duration{200 * time.Millisecond, time.Second}

// request has as its body a []byte, an io.Reader, nothing, or something to send as JSON.
type request struct {
	method, path string
	query        url.Values
	body         any
}

func explain(ctx context.Context, err error) error {
	switch ctx.Err() {
	case nil:
		return failure{ErrUnreachable, err}
	case context.DeadlineExceeded:
		return failure{ErrTimeout, ctx.Err()}
	}
	return ctx.Err()
}

// responseBody gives errors of our kinds.
type responseBody struct {
	io.ReadCloser
	ctx context.Context
}

func (b responseBody) Read(buffer []byte) (int, error) {
	count, err := b.ReadCloser.Read(buffer)
	if err != nil && err != io.EOF {
		err = explain(b.ctx, err)
	}
	return count, err
}

// source remembers its own error, which is no fault of the connection.
type source struct {
	reader io.Reader
	failed chan error
}

func (s source) Read(buffer []byte) (int, error) {
	count, err := s.reader.Read(buffer)
	if err != nil && err != io.EOF && len(s.failed) == 0 {
		s.failed <- err
	}
	return count, err
}

func (c *Client) attempt(ctx context.Context, r request) (io.ReadCloser, error) {
	var body io.Reader
	failed := make(chan error, 1)
	switch given := r.body.(type) {
	case nil:
	case []byte:
		body = bytes.NewReader(given)
	case *bytes.Reader:
		body = given
	case io.Reader:
		body = source{given, failed}
	default:
		text, err := json.Marshal(given)
		if err != nil {
			return nil, err
		}
		body = bytes.NewReader(text)
	}
	outgoing, err := http.NewRequestWithContext(ctx, r.method, c.base+r.path, body)
	if err != nil {
		return nil, err
	}
	outgoing.URL.RawQuery = r.query.Encode()
	if c.token != "" {
		outgoing.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := c.transport.RoundTrip(outgoing)
	if err != nil {
		if len(failed) > 0 {
			return nil, <-failed
		}
		return nil, explain(ctx, err)
	}
	if response.StatusCode < 300 {
		return responseBody{response.Body, ctx}, nil
	}
	defer response.Body.Close()
	var refusal ErrorInfo
	if json.NewDecoder(response.Body).Decode(&refusal) != nil || refusal.Code == "" {
		return nil, fmt.Errorf("the server has answered %s", response.Status)
	}
	return nil, &refusal
}

// open tries again only a GET, or what the server has turned away for now.
func (c *Client) open(ctx context.Context, r request) (io.ReadCloser, error) {
	_, isStream := r.body.(io.Reader)
	for tries := 0; ; tries++ {
		body, err := c.attempt(ctx, r)
		var refusal *ErrorInfo
		isSafe := errors.As(err, &refusal) && refusal.Retryable || r.method == "GET" && errors.Is(err, ErrUnreachable)
		if !isSafe || isStream || tries == len(pauses) {
			return body, err
		}
		select {
		case <-time.After(pauses[tries]):
		case <-ctx.Done():
			return nil, explain(ctx, nil)
		}
	}
}

func call[T any](ctx context.Context, c *Client, r request) (answer T, err error) {
	body, err := c.open(ctx, r)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	text, err := io.ReadAll(body)
	if err == nil && len(text) > 0 {
		err = json.Unmarshal(text, &answer)
	}
	return answer, err
}

func (c *Client) do(ctx context.Context, r request) error {
	_, err := call[struct{}](ctx, c, r)
	return err
}

func items[T any](ctx context.Context, c *Client, path string, query url.Values) (all []T, err error) {
	query.Set("limit", "1000")
	for {
		page, err := call[struct {
			Items []T
			Next  string
		}](ctx, c, request{"GET", path, query, nil})
		if all = append(all, page.Items...); err != nil || page.Next == "" {
			return all, err
		}
		query.Set("after", page.Next)
	}
}

// events gives each server-sent event of a process to take, with its id.
func (c *Client) events(ctx context.Context, r request, take func(id string, event ProcessEvent) error) error {
	body, err := c.open(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	lines, fields := bufio.NewReader(body), map[string][]byte{}
	for {
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if name, value, isField := bytes.Cut(line[:len(line)-1], []byte(": ")); isField {
			fields[string(name)] = value
		} else if data := fields["data"]; data != nil {
			var event ProcessEvent
			if err := json.Unmarshal(data, &event); err != nil {
				return err
			}
			if err := take(string(fields["id"]), event); err != nil {
				return err
			}
			fields = map[string][]byte{}
		}
	}
}
