package server

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait. Nothing should come near it.
const patience = 30 * time.Second

// A rig is a running server.
type rig struct {
	*Server
	t    testing.TB
	cfg  Config
	addr string
}

func start(t testing.TB, cfg Config) *rig {
	t.Helper()
	if cfg.DataDir == "" && !cfg.InMemory {
		cfg.DataDir = t.TempDir()
	}
	if cfg.Logger == nil {
		cfg.Logger = zap.NewNop()
	}
	s, err := New(cfg)
	must(t, err)
	l, err := cfg.Listen("127.0.0.1:0")
	must(t, err)
	served := make(chan error, 1)
	go func() { served <- s.Serve(l) }()
	r := &rig{Server: s, t: t, cfg: cfg, addr: l.Addr().String()}
	t.Cleanup(func() {
		r.kill()
		must(t, <-served)
	})
	return r
}

// kill shuts down with no drain.
func (r *rig) kill() {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = r.Shutdown(ended)
}

func (r *rig) restart() *rig {
	r.kill()
	return start(r.t, r.cfg)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never saw: %s", what)
		}
	}
}

func receive[T any](t testing.TB, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(patience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

var httpClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}

// request takes headers as name, value, …
func (r *rig) request(method, path, body string, headers ...string) (status int, answer string, _ http.Header) {
	req, err := http.NewRequest(method, "http://"+r.addr+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error(), nil
	}
	for i := 0; i < len(headers); i += 2 {
		if req.Header.Set(headers[i], headers[i+1]); headers[i] == "Host" {
			req.Host = headers[i+1]
		}
	}
	resp, err := httpClient.Do(req)
	if err != nil {
		return 0, err.Error(), nil
	}
	defer resp.Body.Close()
	data, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(data), resp.Header
}

// A wire is a Socket.IO client on a WebSocket.
type wire struct {
	t      testing.TB
	ws     *websocket.Conn
	id     string
	frames chan string // closed at the end; a binary one begins with "b"
	mute   atomic.Bool // answer no pings
	err    error       // why it ended
}

func (r *rig) dialRaw(query string) *websocket.Conn {
	r.t.Helper()
	ws, _, err := websocket.Dial(r.t.Context(), "ws://"+r.addr+"/socket.io/?EIO=4&transport=websocket"+query, nil) //nolint:bodyclose // Dial closes it
	must(r.t, err)
	ws.SetReadLimit(-1)
	r.t.Cleanup(func() { _ = ws.CloseNow() })
	return ws
}

func listen(t testing.TB, ws *websocket.Conn) *wire {
	w := &wire{t: t, ws: ws, frames: make(chan string, 8192)}
	go func() {
		defer close(w.frames)
		for {
			kind, frame, err := ws.Read(context.Background())
			switch {
			case err != nil:
				w.err = err
				return
			case kind == websocket.MessageBinary:
				w.frames <- "b" + string(frame)
			case string(frame) != "2":
				w.frames <- string(frame)
			case !w.mute.Load():
				_ = ws.Write(context.Background(), websocket.MessageText, []byte("3"))
			}
		}
	}()
	return w
}

func (r *rig) dial() *wire {
	r.t.Helper()
	w := listen(r.t, r.dialRaw(""))
	w.next()
	w.write("40")
	var connected struct{ SID string }
	must(r.t, json.Unmarshal([]byte(strings.TrimPrefix(w.next(), "40")), &connected))
	w.id = connected.SID
	return w
}

func (r *rig) login(token string) *wire {
	r.t.Helper()
	w := r.dial()
	w.emit("AUTHENTICATION", `{"token":%q}`, token)
	w.expect("AUTH_OK", `{}`)
	return w
}

func (w *wire) write(frame string) {
	w.t.Helper()
	must(w.t, w.ws.Write(context.Background(), websocket.MessageText, []byte(frame)))
}

func (w *wire) attach(data string) {
	w.t.Helper()
	must(w.t, w.ws.Write(context.Background(), websocket.MessageBinary, []byte(data)))
}

func (w *wire) emit(event, format string, args ...any) {
	w.t.Helper()
	w.write(fmt.Sprintf(`42[%q,%s]`, event, fmt.Sprintf(format, args...)))
}

// next is empty once the socket has closed.
func (w *wire) next() string {
	w.t.Helper()
	return receive(w.t, w.frames)
}

// expect takes the next frame, which must be this event with at least these
// fields, and returns its argument if that is an object.
func (w *wire) expect(event, format string, args ...any) object {
	w.t.Helper()
	frame, want := w.next(), fmt.Sprintf(`[%q,%s]`, event, fmt.Sprintf(format, args...))
	got := parseJSON(strings.TrimLeft(frame, "0123456789-"))
	if !holds(got, parseJSON(want)) {
		w.t.Fatalf("got %.300s\nwant %.300s", frame, want)
	}
	arg, _ := got.([]any)[1].(object)
	return arg
}

func parseJSON(text string) (v any) {
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		return err
	}
	return v
}

// holds is equality, but an object may have more fields than were wanted.
func holds(got, want any) bool {
	switch want := want.(type) {
	case error:
		return false
	case object:
		got, ok := got.(object)
		for key, value := range want {
			if field, present := got[key]; !present || !holds(field, value) {
				return false
			}
		}
		return ok
	case []any:
		got, ok := got.([]any)
		for i := range want {
			if len(got) != len(want) || !holds(got[i], want[i]) {
				return false
			}
		}
		return ok && len(got) == len(want)
	}
	return reflect.DeepEqual(got, want)
}

// call sends an event with an ack id, whose answer must be the next frame.
func (w *wire) call(event, arg string) any {
	w.t.Helper()
	w.write(fmt.Sprintf(`427[%q,%s]`, event, arg))
	frame := w.next()
	if !strings.HasPrefix(frame, "437[") {
		w.t.Fatalf("got %.300s, want the answer to %s", frame, event)
	}
	return parseJSON(frame[3:]).([]any)[0]
}

// sync waits until the server has handled what was sent, and has said nothing else.
func (w *wire) sync() {
	w.t.Helper()
	w.call("PING", "{}")
}

// rest returns all the frames up to the end of the socket.
func (w *wire) rest() (frames []string) {
	w.t.Helper()
	for frame := w.next(); frame != ""; frame = w.next() {
		frames = append(frames, frame)
	}
	return frames
}

// leave says goodbye, and returns once the server has let go of the client.
func (w *wire) leave() {
	w.t.Helper()
	w.write("41")
	w.rest()
}

// subscribe subscribes a consumer to producer "p"'s event "e", unless the
// fields, which begin with a comma, say otherwise. Deliveries may follow.
func (w *wire) subscribe(consumer, fields string) {
	w.t.Helper()
	w.emit("CONSUMER", `{"name":%q,"id":%[1]q}`, consumer)
	w.emit("SUBSCRIBE", `{"producer":"p","event":"e","consumer":%q,"consumer_id":%[1]q%s}`, consumer, fields)
}

func (r *rig) subscriber(consumer, fields string) *wire {
	r.t.Helper()
	w := r.dial()
	w.subscribe(consumer, fields)
	w.sync()
	return w
}

// produce publishes numbers as "p"'s event "e", unless the fields say otherwise.
func (w *wire) produce(fields string, numbers ...int) {
	w.t.Helper()
	for _, n := range numbers {
		w.emit("PRODUCE", `{"from":"p","event":"e","message":%d%s}`, n, fields)
	}
	w.sync()
}

// consume expects these numbers from "p"'s event "e", and returns their msgIds.
func (w *wire) consume(numbers ...int) (ids []string) {
	w.t.Helper()
	for _, n := range numbers {
		id, _ := w.expect("CONSUME-p-e", `{"message":%d}`, n)["msgId"].(string)
		ids = append(ids, id)
	}
	return ids
}

func (w *wire) ack(ids ...string) {
	w.t.Helper()
	for _, id := range ids {
		w.emit("ACK", `{"msgId":%q}`, id)
		w.expect("ACK_OK", `{"ok":true,"msgId":%q}`, id)
	}
}

func sign(secret, event, body string, at time.Time) string {
	s := sio.Signed{Body: []byte(body), Proof: sio.Proof{Timestamp: at.UnixMilli(), Nonce: rand.Text()}}
	s.Proof.Signature = sio.Signature(secret, s.SignedText(event))
	return string(encode(s))
}

func (r *rig) signed(secret, event, format string, args ...any) object {
	r.t.Helper()
	w := r.dial()
	defer w.leave()
	return w.call(event, sign(secret, event, fmt.Sprintf(format, args...), time.Now())).(object)
}

// command runs a management command that must succeed.
func (r *rig) command(format string, args ...any) object {
	r.t.Helper()
	reply := r.signed(adminToken, "AUTH_MANAGEMENT_COMMAND", format, args...)
	check(r.t, reply, `{"ok":true}`)
	return reply
}

// queued counts what the default realm's queues hold.
func (r *rig) queued() broker.Stats { return r.findRealm(defaultRealm).broker.Stats() }

func (r *rig) awaitDeadLetters(n int) {
	r.t.Helper()
	eventually(r.t, "the dead letters", func() bool { return r.queued().DeadLetters == n })
}

// awaitEmpty waits until every queued message has been settled.
func (r *rig) awaitEmpty() {
	r.t.Helper()
	eventually(r.t, "empty queues", func() bool { q := r.queued(); return q.Ready+q.Unsettled+q.Waiting == 0 })
}

func check(t testing.TB, got any, format string, args ...any) {
	t.Helper()
	if want := fmt.Sprintf(format, args...); !holds(got, parseJSON(want)) {
		t.Fatalf("got %.600s\nwant %s", encode(got), want)
	}
}

const adminToken = "FAKE-admin-token"

// withAdmin has authentication off, but can be sent signed commands.
var withAdmin = Config{Auth: Auth{Tokens: []Token{{Token: adminToken, Realm: "*", Role: RoleAdmin}}}}

// secured has a token "REALM-ROLE" for each role in the realms acme and globex.
func secured() Config {
	auth := Auth{Enabled: true, JWTSecret: "FAKE-jwt-secret", Tokens: []Token{withAdmin.Auth.Tokens[0]}, Realms: map[string]Realm{
		"acme":   {Key: "FAKE-realm-key", ManagerKey: "FAKE-manager-key"},
		"globex": {Key: "globex-key", ManagerKey: "globex-manager-key"},
		"open":   {Required: new(false)},
	}}
	for _, realm := range []string{"acme", "globex"} {
		for role := range roleRights {
			auth.Tokens = append(auth.Tokens, Token{Token: realm + "-" + string(role), Realm: realm, Role: role, ClientID: string(role)})
		}
	}
	return Config{Auth: auth}
}
