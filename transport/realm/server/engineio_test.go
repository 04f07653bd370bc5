package server

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const pollingPath = "/socket.io/?EIO=4&transport=polling"

// A poller is a Socket.IO client on HTTP long-polling.
type poller struct {
	*rig
	sid     string
	packets []string
}

func (r *rig) poller() *poller {
	r.t.Helper()
	_, answer, _ := r.request("GET", pollingPath, "")
	var open sio.Handshake
	must(r.t, json.Unmarshal([]byte(strings.TrimPrefix(answer, "0")), &open))
	check(r.t, parseJSON(answer[1:]), `{"upgrades":["websocket"],"pingInterval":5000,"pingTimeout":10000}`)
	p := &poller{rig: r, sid: open.SID}
	p.post("40")
	p.want(`40{"sid":`)
	return p
}

func (p *poller) path() string { return pollingPath + "&sid=" + p.sid }

func (p *poller) post(packets ...string) {
	p.t.Helper()
	if status, answer, _ := p.request("POST", p.path(), strings.Join(packets, "\x1e")); answer != "ok" {
		p.t.Fatalf("POST: %d %s", status, answer)
	}
}

func (p *poller) want(prefix string) {
	p.t.Helper()
	for {
		if len(p.packets) == 0 {
			_, answer, _ := p.request("GET", p.path(), "")
			p.packets = strings.Split(answer, "\x1e")
		}
		got := p.packets[0]
		if p.packets = p.packets[1:]; strings.HasPrefix(got, prefix) {
			return
		} else if got != "2" {
			p.t.Fatalf("polled %s, want %s", got, prefix)
		}
		p.post("3")
	}
}

const subscribeFrame = `42["SUBSCRIBE",{"producer":"p","event":"e","consumer":"c"}]`

func TestPolling(t *testing.T) {
	t.Parallel()
	p := start(t, Config{}).poller()
	p.post(subscribeFrame, `451-["PRODUCE",{"from":"p","event":"e","message":{"_placeholder":true,"num":0}}]`, "bAAH+/w==")
	p.want(`451-["CONSUME-p-e",{"event":"e","message":{"_placeholder":true,"num":0},"from":"p"}]`)
	p.want("bAAH+/w==")
	p.post("41")
	eventually(t, "the session's end", func() bool {
		status, answer, _ := p.request("GET", p.path(), "")
		return status == 400 && holds(parseJSON(answer), object{"code": 1.0})
	})
}

func TestPollingClientHearsWhyItIsDismissed(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("c", "")
	p := r.poller()
	p.post(subscribeFrame)
	p.want(`42["ERROR",{"code":-3`)
	p.want("41")
	if len(p.packets) > 0 {
		t.Errorf("%q came in the same answer; a close must come alone", p.packets)
	}
}

func TestUpgrade(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	p := r.poller()

	failed := listen(t, r.dialRaw("&sid="+p.sid))
	failed.write("5") // with no probe
	failed.rest()
	p.post(`421["PING",{}]`)
	p.want("431")

	waiting := make(chan string, 1)
	go func() {
		_, answer, _ := r.request("GET", p.path(), "")
		waiting <- answer
	}()
	w := listen(t, r.dialRaw("&sid="+p.sid))
	w.write("2probe")
	if probe, released := w.next(), receive(t, waiting); probe != "3probe" || released != "6" && released != "2" {
		t.Fatalf("the probe got %q and the waiting poll %q", probe, released)
	}
	p.post(subscribeFrame, `42["PRODUCE",{"from":"p","event":"e","message":1}]`)
	w.write("5")
	w.consume(1)
	if status, _, _ := r.request("GET", p.path(), ""); status != 400 {
		t.Errorf("polling after the upgrade is %d", status)
	}
	w.sync()
}

func TestBadHandshakes(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	for query, code := range map[string]int{
		"GET EIO=3&transport=polling": 5, "GET EIO=4&transport=pigeon": 0,
		"POST EIO=4&transport=polling": 2, "GET EIO=4&transport=polling&sid=unknown": 1,
	} {
		method, query, _ := strings.Cut(query, " ")
		_, answer, _ := r.request(method, "/socket.io/?"+query, "")
		check(t, parseJSON(answer), `{"code":%d}`, code)
	}
	w := r.dial()
	w.write("40/admin,")
	if got := w.next(); got != `44/admin,{"message":"Invalid namespace"}` {
		t.Errorf("another namespace gets %s", got)
	}
}

func TestSilentClientLosesItsName(t *testing.T) {
	t.Parallel()
	r := start(t, Config{PingInterval: 50 * time.Millisecond, PingTimeout: 2 * time.Second})
	lively, silent := r.subscriber("lively", ""), r.subscriber("c", "")
	silent.mute.Store(true)
	silent.rest()
	r.subscriber("c", "")
	lively.sync()
}

func TestQuit(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	w, other := r.dial(), r.dial()
	w.emit("QUIT", `%q`, other.id)
	w.sync()
	w.emit("QUIT", `%q`, w.id)
	if got := w.next(); got != "41" {
		t.Errorf("QUIT gets %q", got)
	}
	other.sync()
}

func TestMountedUnderAPath(t *testing.T) {
	t.Parallel()
	r := start(t, Config{InMemory: true})
	host := httptest.NewServer(http.StripPrefix("/mq", r.Server))
	defer host.Close()
	defer r.kill()
	mounted := &rig{Server: r.Server, t: t, addr: host.Listener.Addr().String() + "/mq"}
	c := mounted.subscriber("c", "")
	mounted.poller().post(`42["PRODUCE",{"from":"p","event":"e","message":1}]`)
	c.consume(1)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	donor := httptest.NewTLSServer(nil) // for its certificate, and a client that trusts it
	defer donor.Close()
	r := start(t, Config{TLS: &tls.Config{Certificates: donor.TLS.Certificates}})
	ws, _, err := websocket.Dial(t.Context(), "wss://"+r.addr+"/socket.io/?EIO=4&transport=websocket", &websocket.DialOptions{HTTPClient: donor.Client()}) //nolint:bodyclose // Dial closes it
	must(t, err)
	t.Cleanup(func() { _ = ws.CloseNow() })
	if open := listen(t, ws).next(); !strings.HasPrefix(open, "0{") {
		t.Errorf("the first frame is %q", open)
	}
}

func TestOrigins(t *testing.T) {
	t.Parallel()
	r := start(t, Config{AllowedOrigins: []string{" HTTPS://App.example.com:443/"}})
	for origin, allowed := range map[string]bool{
		"https://app.example.com": true, "http://" + r.addr: true,
		"http://app.example.com": false, "https://app.example.com.evil.test": false, "null": false, "http://127.0.0.1:1": false,
	} {
		for _, path := range []string{pollingPath, "/api/stats"} {
			status, _, header := r.request("GET", path, "", "Origin", origin)
			if (status == 200) != allowed || (header.Get("Access-Control-Allow-Origin") == origin) != allowed {
				t.Errorf("%s from %s: %d, %v", path, origin, status, header)
			}
		}
		ws, _, err := websocket.Dial(t.Context(), "ws://"+r.addr+"/socket.io/?EIO=4&transport=websocket", &websocket.DialOptions{HTTPHeader: http.Header{"Origin": {origin}}}) //nolint:bodyclose // Dial closes it
		if (err == nil) != allowed {
			t.Errorf("a WebSocket from %s: %v", origin, err)
		} else if allowed {
			_ = ws.CloseNow()
		}
	}
}

func TestReboundHostNames(t *testing.T) {
	t.Parallel()
	locked := secured()
	delete(locked.Auth.Realms, "open")
	for name, tc := range map[string]struct {
		cfg  Config
		host string
		want int
	}{
		"no auth":       {Config{}, "evil.test:17352", 403},
		"an open realm": {secured(), "evil.test", 403},
		"localhost":     {Config{}, "LocalHost:17352", 200},
		"an address":    {Config{}, "[::1]:17352", 200},
		"listed":        {Config{AllowedHosts: []string{"MQ.example.com"}}, "mq.example.com:443", 200},
		"all secret":    {locked, "mq.example.com", 200},
	} {
		if status, answer, _ := start(t, tc.cfg).request("GET", pollingPath, "", "Host", tc.host, "Origin", "http://"+tc.host); status != tc.want {
			t.Errorf("%s: %d %s", name, status, answer)
		}
	}
}

// publicListener claims an address that other machines could reach.
type publicListener struct{ net.Listener }

func (publicListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero} }

func TestOnlyLoopbackWithoutAuth(t *testing.T) {
	t.Parallel()
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		if l, err := (Config{}).Listen(address); !errors.Is(err, ErrExposed) {
			t.Errorf("Listen(%q) = %v, %v", address, l, err)
		}
	}
	l, err := Config{}.Listen("127.0.0.1:0")
	must(t, err)
	r := start(t, Config{})
	if err := r.Serve(publicListener{l}); !errors.Is(err, ErrExposed) {
		t.Errorf("Serve: %v", err)
	}
	for _, cfg := range []Config{{AllowUnauthenticated: true}, secured()} {
		must(t, cfg.checkAddress(publicListener{}.Addr()))
	}

	host := &httptest.Server{Config: &http.Server{Handler: r.Server}}
	host.Listener, err = Config{}.Listen("127.0.0.1:0")
	must(t, err)
	host.Listener = publicConns{host.Listener}
	host.Start()
	defer host.Close()
	if status, _, _ := (&rig{addr: host.Listener.Addr().String()}).request("GET", pollingPath, ""); status != 403 {
		t.Errorf("mounted on a public address, the server answers %d", status)
	}
}

type (
	publicConns struct{ net.Listener }
	publicConn  struct{ net.Conn }
)

func (l publicConns) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return publicConn{conn}, err
}

func (publicConn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1)} }
