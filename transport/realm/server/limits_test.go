package server

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/internal/store"
)

func TestBadEventsAreRefusedAndHarmless(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxMessageSize: 1000, MaxJSONDepth: 3}})
	c, w := r.subscriber("c", ""), r.dial()
	long := strings.Repeat("x", 256)
	const to = `"from":"p","event":"e"`
	for frames, code := range map[string]int{
		`42["PRODUCE"]`: 400, `42["PRODUCE",{"message":1}]`: 400, `42["PRODUCE",{"event":7}]`: 400, `42["PRODUCE","{oops"]`: 400,
		`42["PRODUCE",{"event":"` + long + `"}]`:                                           400,
		`42["PRODUCE",{` + to + `,"ttl":"soon"}]`:                                          400,
		`42["PRODUCE",{` + to + `,"message":[[[[1]]]]}]`:                                   400,
		`42["PRODUCE",{` + to + `,"message":"` + strings.Repeat("x", 999) + `"}]`:          413,
		`42["PRODUCE",{` + to + `,"method":"broadcast","broadcast":"group"}]`:              400,
		`451-["PRODUCE",{` + to + `,"message":{"_placeholder":true,"num":1}}]|a`:           400,
		`451-["PRODUCE",{` + to + `,"to":{"_placeholder":true,"num":0}}]|a`:                400,
		`451-["PRODUCE",{` + to + `,"message":[[[[1]]]]}]|a`:                               400,
		`452-["PRODUCE",{` + to + `}]|` + strings.Repeat("a", 1001) + "|a":                 413,
		`4511-["PRODUCE",{` + to + `}]` + strings.Repeat("|a", 11):                         413,
		`42["PRODUCE_CHUNK",{"transferId":"t","index":2,"total":2,"data":""}]`:             400,
		`42["PRODUCE_CHUNK",{"transferId":"t","index":0,"total":1000000000,"data":""}]`:    413,
		`42["PRODUCE_CHUNK",{"transferId":"t","index":0,"total":1,"data":"[[[[[[]]]]]]"}]`: 400,
		`42["CONSUMER",{}]`: -1, `42["PRODUCER",{"name":"` + long + `"}]`: 400,
		`42["SUBSCRIBE",{"event":"e","mode":"regex"}]`:                 400,
		`42["SUBSCRIBE",{"event":"e","ack_timeout":"a while"}]`:        400,
		`42["SUBSCRIBE",{"event":"e","retry":{"max_attempts":-1}}]`:    400,
		`42["SUBSCRIBE",{"event":"e","retry":{"backoff":"sometime"}}]`: 400,
		`42["UNSUBSCRIBE",{"event":"e"}]`:                              400,
	} {
		parts := strings.Split(frames, "|")
		w.write(parts[0])
		for _, attachment := range parts[1:] {
			w.attach(attachment)
		}
		w.expect("ERROR", `{"code":%d}`, code)
		w.sync()
	}
	atTheLimits := `[[["` + strings.Repeat("x", 992) + `"]]]`
	w.emit("PRODUCE", `{%s,"message":%s}`, to, atTheLimits)
	c.expect("CONSUME-p-e", `{"message":%s}`, atTheLimits)
}

func TestBrokenPacketsCloseTheConnection(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	for _, frame := range []string{"", "9", "47", `42["PING"`, `42[1]`, "42[\"\xff\"]", `42/other,["PING"]`, `459999-["PRODUCE"]`, `431[]`} {
		w := r.dial()
		w.write(frame)
		w.expect("ERROR", `{"code":400}`)
		w.rest()
	}
}

func TestOversizedInputIsCutShort(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxMessageSize: 1000}})
	w, piece := r.dial(), strings.Repeat("x", 40_000)
	for i := range 2 { // it is refused before the last chunk
		w.emit("PRODUCE_CHUNK", `{"transferId":"t","index":%d,"total":9,"data":%q}`, i, piece)
	}
	w.expect("ERROR", `{"code":413}`)
	w.write(piece + piece)
	w.expect("ERROR", `{"code":413}`)
	w.rest()
	if status := websocket.CloseStatus(w.err); status != websocket.StatusMessageTooBig {
		t.Errorf("the socket ended with %v", w.err)
	}
	if status, _, _ := r.request("POST", r.poller().path(), piece+piece+piece); status != 413 {
		t.Errorf("an oversized POST is %d", status)
	}
}

func TestCountLimits(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxConnections: 2, MaxNames: 2, MaxSubscriptions: 2, MaxRealmSubscriptions: 3}})
	a, b := r.subscriber("a", ""), r.subscriber("b", "")
	if status, answer, _ := r.request("GET", pollingPath, ""); status != 503 || !strings.Contains(answer, "max_connections") {
		t.Errorf("a third connection gets %d %s", status, answer)
	}
	a.emit("PRODUCER", `{"name":"second"}`)
	a.emit("PRODUCER", `{"name":"third"}`)
	a.expect("RATE_LIMITED", `{"code":429,"reason":"names"}`)
	a.subscribe("a", `,"event":"second"`)
	a.subscribe("a", `,"event":"second"`) // a repeat takes no room
	a.sync()
	for w, name := range map[*wire]string{a: "a", b: "b"} {
		w.subscribe(name, `,"event":"third"`)
		w.expect("RATE_LIMITED", `{"reason":"subscriptions"}`)
	}
	a.emit("UNSUBSCRIBE", `"p-second"`)
	a.leave()
	b.subscribe("b", `,"event":"third"`)
	b.sync()
	eventually(t, "a free place", func() bool { return r.connectionCount() == 1 })
	r.dial()
}

func TestPendingRequestsAreBounded(t *testing.T) {
	t.Parallel()
	r := start(t, secured())
	var w *wire
	for i := range maxRequestsPerRealm {
		if i%maxRequestsPerClient == 0 {
			w = r.dial()
		}
		check(t, w.ask("acme", fmt.Sprint(i), "t", ""), `{"ok":true}`)
	}
	check(t, w.ask("globex", "more", "t", ""), `{"code":429}`)
	check(t, r.dial().ask("acme", "more", "t", ""), `{"code":429}`)
	check(t, r.dial().ask("globex", "more", "t", ""), `{"ok":true}`)
}

func TestLimitsBeforeAuthentication(t *testing.T) {
	t.Parallel()
	cfg := secured()
	cfg.Limits = Limits{AuthTimeout: 3 * time.Second, MaxBytesBeforeAuth: 1000}
	r := start(t, cfg)
	admitted, applicant := r.login("acme-both"), r.dial()
	check(t, applicant.ask("acme", "d", "t", ""), `{"ok":true}`)
	idle, chatty := r.dial(), r.dial()
	for range 3 {
		chatty.emit("HELLO", `%q`, strings.Repeat("x", 400))
	}
	if chatty.rest(); websocket.CloseStatus(chatty.err) != websocket.StatusMessageTooBig {
		t.Errorf("a talkative stranger ended with %v", chatty.err)
	}
	idle.expect("AUTH_FAIL", `{"message":"Not authenticated in time"}`)
	idle.rest()
	admitted.produce(`,"to":"`+strings.Repeat("x", 2000)+`"`, 1)
	check(t, applicant.call("AUTHORIZATION_NEXT", `{}`), `{"code":401}`) // it is still connected
}

func TestConsumerThatStopsReadingSlowsNobody(t *testing.T) {
	t.Parallel()
	const limit, size, count = 1 << 20, 64 << 10, 600
	r := start(t, Config{Limits: Limits{MaxOutputBytes: limit}, PingTimeout: time.Hour})
	for name, fields := range map[string]string{"plain": "", "durable": durable} {
		ws := r.dialRaw("")
		for _, frame := range []string{"40", fmt.Sprintf(`42["SUBSCRIBE",{"producer":"p","event":"e","consumer":%q%s}]`, name, fields)} {
			must(t, ws.Write(t.Context(), websocket.MessageText, []byte(frame)))
		}
	}
	registry := func() (offline, feeds int) { return r.findRealm(defaultRealm).registry.count() }
	reader, p := r.subscriber("reader", ""), r.dial()
	eventually(t, "the subscriptions", func() bool { _, feeds := registry(); return feeds == 3 })
	body := strings.Repeat("x", size)
	for range count {
		p.write(`42["PRODUCE",{"from":"p","event":"e","message":"` + body + `"}]`)
		if got := reader.next(); len(got) < size {
			t.Fatalf("the reader got %q", got)
		}
	}
	eventually(t, "the plain consumer dropped", func() bool { offline, _ := registry(); return offline == 1 })
	if q := r.queued(); q.Ready+q.Unsettled != count || q.Consumers != 1 {
		t.Errorf("the durable consumer should be online with all its messages kept: %+v", q)
	}
}

func TestFullStoreIsReportedBeforeThePong(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{MaxStoreBytes: 1 << 20}})
	r.subscriber("c", durable).leave()
	p := r.dial()
	p.emit("PRODUCE", `{"from":"p","event":"e","message":%q}`, strings.Repeat("x", 2<<20))
	p.write(`421["PING",{}]`)
	p.expect("ERROR", `{"code":503}`)
	eventually(t, "a blocked server", func() bool {
		_, answer, _ := r.request("GET", "/health", "")
		return strings.Contains(answer, `"status":"blocked"`)
	})
}

func TestSecondServerOnADirectory(t *testing.T) {
	t.Parallel()
	if _, err := New(start(t, Config{}).cfg); !errors.Is(err, store.ErrInUse) {
		t.Errorf("got %v", err)
	}
}

func TestOversizedCommandIsRefusedUnread(t *testing.T) {
	t.Parallel()
	reply := start(t, withAdmin).signed(adminToken, "AUTH_MANAGEMENT_COMMAND", `{"command":"get","reason":%q}`, strings.Repeat("x", maxCommandSize))
	check(t, reply, `{"code":413}`)
}

// stall begins a POST whose body has two bytes, and sends neither.
func (r *rig) stall(path string) net.Conn {
	r.t.Helper()
	conn, err := net.Dial("tcp", r.addr)
	must(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	must(r.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n", path)
	must(r.t, err)
	return conn
}

func TestOnlyASessionMayTakeItsTimeOverARequest(t *testing.T) {
	t.Parallel()
	r := start(t, Config{Limits: Limits{AuthTimeout: 2 * time.Second}})
	p := r.poller()
	member := r.stall(p.path())
	for range 2 { // the second begins well after the member's, and so outlasts its timeout
		_, err := io.ReadAll(r.stall("/health"))
		must(t, err)
	}
	_, err := io.WriteString(member, "40")
	must(t, err)
	p.want(`40{"sid":`)
}

func TestPingsOvertakeABacklog(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c := r.detachedClient()
	defer c.abort()
	c.handleFrame([]byte(subscribeFrame), false)
	r.dial().produce(`,"to":"`+strings.Repeat("x", 40<<10)+`"`, make([]int, 10)...)
	c.beat()
	var last string
	for frame := range c.collect().frames() {
		last = string(frame)
	}
	if last != "2" || c.collect() == nil {
		t.Errorf("the first of several writes ends with %.40q; a consumer that is behind would seem silent", last)
	}
}
