package server

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A recorded is one line of a transcript of tyo-mq's own server and client.
type recorded struct {
	At               int `json:"t_ms"`
	Conn, Dir, Frame string
	HTTP, Note       string
	Binary           bool
}

// A departure is where this server answers a transcript differently by design.
type departure struct {
	rewrite []string // pairs of a recorded text and ours
	absent  []string // in recorded frames that we do not send, or not then
	extra   []string // patterns of the frames, as "conn frame", that we send besides
}

var departures = map[string]departure{
	"auth-refused-role": {rewrite: []string{
		"Anonymous consumers", "Anonymous names", "Set a unique app_id per broker/instance.", "Give the client a name of its own.",
	}},
	"duplicate-name": {rewrite: []string{"Use a unique app_id per broker/instance.", "Give each instance a name of its own."}},
	"durable-replay": {
		absent: []string{`"CONSUME-orders-new",{"event":"new","message":3`},
		extra:  []string{`worker#2 .*"message":3`},
	},
	"fault-ack-without-durable": {extra: []string{`worker .*CONSUME-orders-new.*"delivery_attempt":1`}},
	"group":                     {extra: []string{`a#2 .*"message":6`}},
	"retry-dead-letter":         {rewrite: []string{`"subscriptions":3`, `"subscriptions":1`}, extra: []string{"orders SUBSCRIBE-TO"}},
	"subscribe-3-all-events": {
		absent: []string{"Message name should be a object"},
		extra:  []string{`station .*SUBSCRIBE-TO.*station-tm-all`, `dashboard .*CONSUME-station-TM-ALL.*"message":1`, `dashboard .*CONSUME-station-TM-ALL.*"message":2`},
	},
	"ttl":         {absent: []string{`"CONSUME-src-e",{"event":"e","message":"not a number`}},
	"unsubscribe": {absent: []string{`"CONSUME-station-temp",{"event":"temp","message":3`}},
}

func TestTranscripts(t *testing.T) {
	t.Parallel()
	paths, err := filepath.Glob("../testdata/transcripts/*.jsonl")
	if err != nil || len(paths) < 20 {
		t.Fatalf("found %d transcripts: %v", len(paths), err)
	}
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".jsonl")
		if name == "chunked" || name == "handshake-polling-upgrade" {
			continue // TestChunks and TestUpgrade follow them; they are not whole frames on one WebSocket
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := withAdmin
			if strings.HasPrefix(name, "auth") {
				cfg = secured()
				cfg.Auth.Realms["default"] = Realm{RequireKey: new(false)}
				cfg.Auth.Tokens = append(cfg.Auth.Tokens,
					Token{Token: "FAKE-producer-token", Realm: "acme", Role: RoleProducer}, Token{Token: "FAKE-consumer-token", Realm: "acme", Role: RoleConsumer})
			}
			p := &player{rig: start(t, cfg), departure: departures[name], wires: map[string]*wire{}, unread: map[string][]string{}, ids: map[string]string{}}
			data, err := os.ReadFile(path)
			must(t, err)
			previous := 0
			for line := range strings.Lines(string(data)) {
				var r recorded
				must(t, json.Unmarshal([]byte(line), &r))
				if gap := r.At - previous; name == "ttl" && gap > 400 {
					time.Sleep(time.Duration(gap) * time.Millisecond) // the messages must age
				}
				if previous = r.At; strings.Contains(r.Frame, "dlq_list") {
					p.awaitDeadLetters(2)
					// A busy machine must not make the replay time out too.
					p.wires["worker"].emit("SUBSCRIBE", `{"event":"new","producer":"orders","consumer":"worker","durable":true,"ack":true}`)
					p.settle("worker")
				}
				p.play(r)
			}
			p.finish()
		})
	}
}

// A player sends a transcript's client frames and expects its server frames.
type player struct {
	*rig
	departure
	wires  map[string]*wire
	unread map[string][]string
	ids    map[string]string // recorded to ours
}

var (
	generatedID = regexp.MustCompile(`\b(msg|authreq)-[\w-]+`)
	clockTime   = regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+Z|\b\d{13}\b`)
	signedWith  = regexp.MustCompile(`signed with (\S+)`)
)

func (p *player) play(r recorded) {
	if r.Binary {
		data, err := base64.StdEncoding.DecodeString(r.Frame)
		must(p.t, err)
		r.Frame = "b" + string(data)
	}
	for theirs, ours := range p.ids {
		r.Frame = strings.ReplaceAll(r.Frame, theirs, ours)
	}
	switch w := p.wires[r.Conn]; {
	case strings.HasPrefix(r.Frame, `40{"sid":`):
		p.wires[r.Conn] = p.dial()
		p.ids[strings.Split(r.Frame, `"`)[3]] = p.wires[r.Conn].id
	case r.Frame == "40" || r.Frame[0] != sio.Message && !r.Binary:
	case r.Dir == "s2c":
		p.await(r.Conn, strings.NewReplacer(p.rewrite...).Replace(r.Frame))
	case r.Frame == "41":
		p.settle(r.Conn)
		w.write("41")
		p.unread[r.Conn] = append(p.unread[r.Conn], w.rest()...)
		eventually(p.t, "the connection counted out", func() bool {
			return !slices.ContainsFunc(p.livePeers(), func(live *peer) bool { return live.id == w.id })
		})
	case r.Binary:
		w.attach(r.Frame[1:])
		p.settle(r.Conn)
	default:
		if w.write(p.signAgain(r)); !strings.HasPrefix(r.Frame, "45") {
			p.settle(r.Conn)
		}
	}
}

func (p *player) signAgain(r recorded) string {
	packet, _ := sio.Parse([]byte(r.Frame))
	event, arg, _ := packet.Event(10)
	var signed sio.Signed
	if json.Unmarshal(arg, &signed) != nil || signed.Proof.Signature == "" {
		return r.Frame
	}
	secret := adminToken
	if m := signedWith.FindStringSubmatch(r.Note); m != nil {
		secret = m[1]
	}
	return string(sio.AppendEvent(nil, packet.AckID, event, []byte(sign(secret, event, string(signed.Body), time.Now()))))
}

// settle waits until the server has handled what a connection sent. It takes
// two rounds, so that the pings sent before the first have been answered too.
func (p *player) settle(conn string) {
	w := p.wires[conn]
	for range 2 {
		_ = w.ws.Write(p.t.Context(), websocket.MessageText, []byte(`4299["AUTHORIZATION_NEXT",{}]`)) // answered even before login
		for frame := w.next(); frame != "" && !strings.HasPrefix(frame, "4399["); frame = w.next() {
			p.unread[conn] = append(p.unread[conn], frame)
		}
	}
}

func (p *player) await(conn, want string) {
	if slices.ContainsFunc(p.absent, func(text string) bool { return strings.Contains(want, text) }) {
		return
	}
	got := p.take(conn, want, func(frame string) bool { return sameFrame(frame, want) })
	theirs, ours := generatedID.FindAllString(want, -1), generatedID.FindAllString(got, -1)
	if len(theirs) == len(ours) && !strings.Contains(want, "entries") {
		for i, id := range theirs {
			p.ids[id] = cmp.Or(p.ids[id], ours[i])
		}
	}
}

// take returns a connection's first unread frame that matches.
func (p *player) take(conn, want string, matches func(string) bool) string {
	for {
		if i := slices.IndexFunc(p.unread[conn], matches); i >= 0 {
			frame := p.unread[conn][i]
			p.unread[conn] = slices.Delete(p.unread[conn], i, i+1)
			return frame
		}
		select {
		case frame, open := <-p.wires[conn].frames:
			if p.unread[conn] = append(p.unread[conn], frame); open {
				continue
			}
		case <-time.After(patience):
		}
		p.t.Fatalf("%s never got %s\nbut has %q", conn, want, p.unread[conn])
	}
}

// sameFrame ignores generated ids and times. Answers may have extra fields.
func sameFrame(got, want string) bool {
	parse := func(frame string) (head string, body any) {
		i := strings.IndexByte(frame, '[')
		if i < 0 {
			return frame, nil
		}
		return frame[:i], parseJSON(clockTime.ReplaceAllString(generatedID.ReplaceAllString(frame[i:], "id"), "0"))
	}
	gotHead, gotBody := parse(got)
	wantHead, wantBody := parse(want)
	return gotHead == wantHead && holds(gotBody, wantBody) && (strings.HasPrefix(want, "43") || holds(wantBody, gotBody))
}

func (p *player) finish() {
	for _, extra := range p.extra {
		conn, pattern, _ := strings.Cut(extra, " ")
		p.take(conn, pattern, regexp.MustCompile(pattern).MatchString)
	}
	for conn := range p.wires {
		p.settle(conn)
		for _, frame := range p.unread[conn] {
			if frame != string(sio.Close) {
				p.t.Errorf("%s also got %s", conn, strconv.Quote(frame))
			}
		}
	}
}
