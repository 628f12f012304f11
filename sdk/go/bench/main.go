// This times the SDK beside net/http, in turns. Each line has a side, a call and its seconds.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"time"

	"firesteel"
)

var (
	ctx     = context.Background()
	client  = must(firesteel.NewClient(firesteel.Settings{Host: "unix://" + os.Args[1], Token: os.Args[2]}))
	content = bytes.Repeat([]byte("x"), number(5))
	plain   = http.Client{Transport: &http.Transport{Dial: func(_, _ string) (net.Conn, error) { return net.Dial("unix", os.Args[1]) }}}
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func number(at int) int { return must(strconv.Atoi(os.Args[at])) }

func bare(method, route string, body []byte) []byte {
	request := must(http.NewRequest(method, "http://localhost/v1/sandboxes"+route, bytes.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+os.Args[2])
	response := must(plain.Do(request))
	if response.StatusCode >= 300 {
		panic(response.Status)
	}
	defer response.Body.Close()
	return must(io.ReadAll(response.Body))
}

func post(route string, wish any) (answer map[string]any) {
	must(0, json.Unmarshal(bare("POST", route, must(json.Marshal(wish))), &answer))
	return answer
}

func timed(name string, work func()) {
	defer time.AfterFunc(time.Minute, func() { panic(name + " has hung") }).Stop()
	start := time.Now()
	work()
	fmt.Println(name, time.Since(start).Seconds())
}

func withSDK(hasFiles bool) {
	var box *firesteel.Sandbox
	timed("sdk lease", func() { box = must(client.Create(ctx, firesteel.NewSandbox{Template: "t"})) })
	timed("sdk exec", func() { must(box.Exec(ctx, firesteel.Exec{Command: []string{"echo", "hi"}})) })
	if hasFiles {
		timed("sdk upload", func() { must(box.WriteFile(ctx, "/file", bytes.NewReader(content), 0)) })
		timed("sdk download", func() { must(box.ReadFile(ctx, "/file")) })
	}
	timed("sdk delete", func() { must(0, box.Delete(ctx)) })
}

func without(hasFiles bool) {
	var box string
	timed("bare lease", func() { box = "/" + post("", map[string]string{"template": "t"})["id"].(string) })
	timed("bare exec", func() { post(box+"/exec", map[string][]string{"command": {"echo", "hi"}}) })
	if hasFiles {
		timed("bare upload", func() { bare("PUT", box+"/files?path=/file", content) })
		timed("bare download", func() { bare("GET", box+"/files?path=/file", nil) })
	}
	timed("bare delete", func() { bare("DELETE", box, nil) })
}

func main() {
	sides := []func(bool){withSDK, without}
	for turn := 0; turn < number(3); turn++ {
		for _, side := range sides {
			for tries := 0; *must(client.Pools(ctx))[0].Ready < 4; tries++ {
				if tries == 300 {
					panic("the pool does not fill: " + must(client.Pools(ctx))[0].Error)
				}
				time.Sleep(200 * time.Millisecond)
			}
			time.Sleep(200 * time.Millisecond)
			bare("GET", "", nil)
			must(client.Sandboxes(ctx, ""))
			side(turn >= number(3)-number(4))
		}
		sides[0], sides[1] = sides[1], sides[0]
	}
}
