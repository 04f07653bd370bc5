package compat_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A script is a server that does the handshakes and answers PING, and leaves
// the rest to the test.
type script struct {
	open    string              // the Engine.IO handshake, if not the usual one
	answers map[string][]string // the frames that answer each event

	t     *testing.T
	addr  string
	peers chan *peer
}

// A peer is one of a script's sockets.
type peer struct {
	t         *testing.T
	ws        *websocket.Conn
	requests  chan request // but for the PINGs that it answers
	pongs     chan struct{}
	holdPings atomic.Bool
}

type request struct {
	name, arg string
	ackID     int64
}

const (
	socketID    = "dashboard"
	usualOpen   = `0{"sid":"e","upgrades":[],"pingInterval":600000,"pingTimeout":10000,"maxPayload":52428800}`
	usualAuthOK = `42["AUTH_OK",{"realm":"default","role":"both"}]`
)

func (s *script) start(t *testing.T) *script {
	s.t, s.peers = t, make(chan *peer, 100)
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	s.addr = server.Listener.Addr().String()
	return s
}

func (s *script) url() string { return "realm://" + s.addr }

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ws, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer func() { _ = ws.CloseNow() }()
	ws.SetReadLimit(-1)
	p := &peer{t: s.t, ws: ws, requests: make(chan request, 1<<14), pongs: make(chan struct{}, 1<<10)}
	s.peers <- p
	p.send(cmp.Or(s.open, usualOpen))
	for {
		_, frame, err := ws.Read(context.Background())
		switch {
		case err != nil, string(frame) == "41":
			return
		case string(frame) == "40":
			p.send(`40{"sid":"` + socketID + `"}`)
		case string(frame) == "3":
			select {
			case p.pongs <- struct{}{}:
			default:
			}
		default:
			s.answer(p, frame)
		}
	}
}

func (s *script) answer(p *peer, frame []byte) {
	packet, _ := sio.Parse(frame)
	name, arg, err := packet.Event(100)
	if err != nil {
		s.t.Errorf("the client sent %.200q: %v", frame, err)
	}
	req := request{name, string(arg), packet.AckID}
	if name == "PING" && !p.holdPings.Load() {
		p.pong(req)
		return
	}
	if name == "SUBSCRIBE" && req.field("ack") == true && req.field("durable") != true ||
		name == "PRODUCE" && (req.field("event") == nil || req.field("event") == "" || req.field("guaranteed") != true) {
		s.t.Errorf("the client sent %.200q, which is not safe on a stock server", frame)
	}
	p.requests <- req
	if frames, ok := s.answers[name]; ok {
		p.send(frames...)
	} else if name == "AUTHENTICATION" {
		p.send(usualAuthOK)
	}
}

func (r request) field(name string) any {
	var fields map[string]any
	_ = json.Unmarshal([]byte(r.arg), &fields)
	return fields[name]
}

func (p *peer) send(frames ...string) {
	for _, frame := range frames {
		kind := websocket.MessageText
		if attachment, ok := strings.CutPrefix(frame, binaryMark); ok {
			kind, frame = websocket.MessageBinary, attachment
		}
		_ = p.ws.Write(context.Background(), kind, []byte(frame)) // the client may have gone
	}
}

// binaryMark begins a frame that is to be sent as binary.
const binaryMark = "b"

func (p *peer) pong(ping request) { p.send(fmt.Sprintf(`43%d["{\"pong\":\"PONG\"}"]`, ping.ackID)) }

// accept returns the next socket, past its login.
func (s *script) accept() *peer {
	s.t.Helper()
	p := receive(s.t, s.peers)
	p.expect("AUTHENTICATION")
	return p
}

func (p *peer) expect(name string) request {
	p.t.Helper()
	req := receive(p.t, p.requests)
	if req.name != name {
		p.t.Fatalf("got %s %.200s, want %s", req.name, req.arg, name)
	}
	return req
}

func (p *peer) expectAcks(ids ...string) {
	p.t.Helper()
	for _, id := range ids {
		if got := p.expect("ACK").field("msgId"); got != id {
			p.t.Fatalf("got an ACK for %v, want %s", got, id)
		}
	}
}

// A feed is the socket of a subscription.
type feed struct {
	*peer
	subscribe request
	event     string // as which its messages are delivered
}

func (s *script) acceptFeed() *feed {
	s.t.Helper()
	f := &feed{peer: s.accept()}
	f.expect("CONSUMER")
	f.subscribe = f.expect("SUBSCRIBE")
	f.event = "CONSUME-" + strings.ToLower(fmt.Sprint(f.subscribe.field("producer"), "-", f.subscribe.field("event")))
	return f
}

// delivery is the frame of a message on topic "t", whose body is its id as a
// JSON string.
func delivery(id string, attempt int) string {
	return fmt.Sprintf(`42["CONSUME-ferry-$any-t",{"event":"t","message":%q,"from":"p","msgId":%[1]q,"delivery_attempt":%d}]`, id, attempt)
}

func wantJSON(t *testing.T, got, want string) {
	t.Helper()
	var a, b any
	check(t, json.Unmarshal([]byte(got), &a))
	check(t, json.Unmarshal([]byte(want), &b))
	if !reflect.DeepEqual(a, b) {
		t.Fatalf("got %s\nwant %s", got, want)
	}
}
