//go:build interop

package socketio

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is a server that keeps its address and its store when it restarts.
type rig struct {
	t      *testing.T
	ctx    context.Context // bounds the whole test
	cfg    server.Config
	url    string
	server atomic.Pointer[server.Server]

	upgradeGate chan struct{} // while it is full, polling clients wait to upgrade
}

func newRig(t *testing.T, cfg server.Config) *rig {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), time.Minute)
	t.Cleanup(cancel)
	cfg.DataDir = t.TempDir()
	r := &rig{t: t, ctx: ctx, cfg: cfg, upgradeGate: make(chan struct{}, 1)}
	r.start()
	front := httptest.NewServer(r)
	r.url = front.URL
	t.Cleanup(func() {
		ended, end := context.WithCancel(ctx)
		end()
		_ = r.server.Load().Shutdown(ended) // a killed client has nothing to drain
		front.Close()
	})
	return r
}

func (r *rig) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if query := req.URL.Query(); query.Has("sid") && query.Get("transport") == "websocket" {
		r.upgradeGate <- struct{}{}
		<-r.upgradeGate
	}
	r.server.Load().ServeHTTP(w, req)
}

func (r *rig) start() {
	s, err := server.New(r.cfg)
	check(r.t, err)
	r.server.Store(s)
}

// overEachTransport runs test with a client that only polls, one that begins
// with a WebSocket, and one that upgrades, as it does by default.
func overEachTransport(t *testing.T, cfg server.Config, test func(r *rig, js *client)) {
	t.Parallel()
	for name, transports := range map[string]string{"polling": "polling", "websocket": "websocket", "upgraded": "polling,websocket"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, cfg)
			js, last := r.node(transports), transports[strings.LastIndex(transports, ",")+1:]
			js.do(`"awaitTransport",%q`, last)
			js.expect("transport", `%q`, last)
			test(r, js)
		})
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open connects a Go client. The token may be empty.
func (r *rig) open(token string) messaging.Connection {
	r.t.Helper()
	if token != "" {
		token += "@"
	}
	url := strings.Replace(r.url, "http://", "realm://"+token, 1)
	conn, err := transport.Config{URL: url, OnEvent: func(messaging.Event) {}}.Open(r.ctx)
	check(r.t, err)
	r.t.Cleanup(func() { check(r.t, conn.Close(r.ctx)) })
	return conn
}

// publisher is named "go".
func (r *rig) publisher(token string) messaging.Publisher {
	r.t.Helper()
	p, err := r.open(token).Publisher(r.ctx, messaging.PublisherConfig{Name: "go", Mandatory: true})
	check(r.t, err)
	return p
}

// subscribe returns a function that waits for a Go consumer's next delivery.
func (r *rig) subscribe(cfg messaging.SubscriptionConfig) (next func() messaging.Delivery) {
	r.t.Helper()
	consumer, err := r.open("").Consumer(r.ctx, messaging.ConsumerConfig{})
	check(r.t, err)
	got := make(chan messaging.Delivery, 1024)
	_, err = consumer.Subscribe(r.ctx, cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		got <- messaging.Delivery{Message: d.Message, From: d.From}
		return messaging.Ack, nil
	})
	check(r.t, err)
	return func() (d messaging.Delivery) {
		r.t.Helper()
		select {
		case d = <-got:
		case <-r.ctx.Done():
			r.t.Fatal("a message did not come")
		}
		return d
	}
}

// A client is a running client.js.
type client struct {
	t        *testing.T
	commands io.Writer
	reports  *json.Decoder
	kill     func()
}

// node starts a client and waits until it has connected. The test's end kills it.
func (r *rig) node(transports string) *client {
	r.t.Helper()
	ctx, kill := context.WithCancel(r.ctx)
	cmd := exec.CommandContext(ctx, "node", "client.js", r.url, transports)
	cmd.Stderr = r.t.Output()
	stdin, err := cmd.StdinPipe()
	check(r.t, err)
	stdout, err := cmd.StdoutPipe()
	check(r.t, err)
	check(r.t, cmd.Start())
	r.t.Cleanup(func() {
		kill()
		_ = cmd.Wait()
	})
	c := &client{r.t, stdin, json.NewDecoder(stdout), kill}
	c.expect("connect", `{}`)
	return c
}

// do sends a command and its arguments, as the elements of a JSON array.
func (c *client) do(format string, args ...any) {
	c.t.Helper()
	_, err := fmt.Fprintf(c.commands, "["+format+"]\n", args...)
	check(c.t, err)
}

func (c *client) emit(event, format string, args ...any) {
	c.t.Helper()
	c.do(`"emit",%q,%s`, event, fmt.Sprintf(format, args...))
}

// expect requires the client's next report to be event, with this argument. An
// object may have further fields, and is returned.
func (c *client) expect(event, format string, args ...any) map[string]any {
	c.t.Helper()
	var got [2]any
	var want any
	check(c.t, json.Unmarshal(fmt.Appendf(nil, format, args...), &want))
	err := c.reports.Decode(&got)
	fields, isObject := got[1].(map[string]any)
	compared := got[1]
	if wanted, ok := want.(map[string]any); ok && isObject {
		subset := make(map[string]any)
		for key := range wanted {
			subset[key] = fields[key]
		}
		compared = subset
	}
	if got[0] != event || !reflect.DeepEqual(compared, want) {
		c.t.Fatalf("the client reported %.200v (%v), want %s %.200v", got, err, event, want)
	}
	return fields
}

// sync waits until the server has handled what was sent, and has said nothing else.
func (c *client) sync() {
	c.t.Helper()
	c.do(`"ping"`)
	c.expect("answer", `{"pong":"PONG"}`)
}

// subscribe subscribes the consumer "js" to any producer's "news", unless the
// fields, which begin with a comma, say otherwise.
func (c *client) subscribe(fields string) {
	c.t.Helper()
	c.emit("CONSUMER", `{"name":"js","id":"js"}`)
	c.emit("SUBSCRIBE", `{"producer":"TYO-MQ-ALL","event":"news","consumer":"js","consumer_id":"js"%s}`, fields)
}

// news is the event as which that subscription's messages arrive.
const news = "CONSUME-tyo-mq-all-news"

func (c *client) ack(delivery map[string]any) {
	c.t.Helper()
	c.emit("ACK", `{"msgId":%q}`, delivery["msgId"])
	c.expect("ACK_OK", `{"msgId":%q}`, delivery["msgId"])
}
