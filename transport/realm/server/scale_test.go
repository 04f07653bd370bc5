package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
)

// subscribeMany spreads n subscriptions over the exact and the topic forms.
func subscribeMany(w *wire, n int) {
	for i := range n {
		w.emit("SUBSCRIBE", []string{
			`{"consumer":"many","producer":"p","event":"unit/%d/temp"}`,
			`{"consumer":"many","producer":"TYO-MQ-ALL","event":"unit/%d/+","mode":"topic"}`,
		}[i%2], i)
	}
	w.sync()
}

func TestRoutingAmongManySubscriptions(t *testing.T) {
	t.Parallel()
	r := start(t, Config{InMemory: true})
	w := r.dial()
	subscribeMany(w, 10_000)
	r.dial().produce(`,"event":"unit/7770/temp"`, 1)
	r.dial().produce(`,"event":"unit/7771/temp"`, 2)
	w.expect("CONSUME-p-unit/7770/temp", `{"message":1}`)
	w.expect("CONSUME-tyo-mq-all-unit/7771/+", `{"message":2}`)
	w.sync()
}

func memoryInUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc + stats.StackInuse)
}

// BenchmarkRoute is the server's cost of a 256-byte JSON message, from frame to
// frame, among other subscriptions. It has no sockets.
func BenchmarkRoute(b *testing.B) {
	for _, others := range []int{0, 100_000} {
		b.Run(fmt.Sprint(others), func(b *testing.B) {
			r := start(b, Config{InMemory: true, PingInterval: time.Hour})
			before := memoryInUse()
			subscribeMany(r.dial(), others)
			grown := memoryInUse() - before
			c := r.detachedClient()
			c.handleFrame([]byte(`42["SUBSCRIBE",{"producer":"p","event":"unit/x/temp"}]`), false)
			frame := []byte(`42["PRODUCE",{"from":"p","event":"unit/x/temp","message":` + payload + `}]`)
			b.ReportAllocs()
			for b.Loop() {
				c.handleFrame(frame, false)
				c.collect().recycle()
			}
			if others > 0 {
				b.ReportMetric(grown/float64(others), "B/subscription")
			}
		})
	}
}

var payload = `{"id":12345,"tags":["a","b"],"text":"` + strings.Repeat("x", 217) + `"}`

// BenchmarkSocketIO is one producer and one consumer, over loopback.
func BenchmarkSocketIO(b *testing.B) {
	for name, fields := range map[string]string{"plain": "", "acknowledged": acknowledged} {
		b.Run(name, func(b *testing.B) {
			r := start(b, Config{Limits: Limits{MaxOutputBytes: 1 << 30}})
			c, p := r.subscriber("c", fields), r.dial()
			b.ResetTimer()
			go func() {
				frame := []byte(`42["PRODUCE",{"from":"p","event":"e","message":` + payload + `}]`)
				for range b.N {
					_ = p.ws.Write(context.Background(), websocket.MessageText, frame) // the consumer will miss it
				}
			}()
			for done := 0; done < b.N; {
				frame := <-c.frames
				if _, id, tracked := strings.Cut(frame, `"msg_id":`); tracked {
					c.write(`42["ACK",{"msgId":` + id[:strings.IndexByte(id, ',')] + `}]`)
				} else if done++; frame == "" {
					b.Fatal(c.err)
				}
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
		})
	}
}

// BenchmarkIdleConsumers holds 10,000 consumers and reaches them all with one
// message. They use pipes, to need no file descriptors; the memory is both ends'.
func BenchmarkIdleConsumers(b *testing.B) {
	const count = 10_000
	r := start(b, Config{InMemory: true, PingInterval: time.Hour})
	pipes := pipeListener(make(chan net.Conn))
	go func() { _ = r.Serve(pipes) }() // it ends with the rig
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: &http.Transport{DialContext: pipes.dial}}}
	before, sockets := memoryInUse(), make([]*websocket.Conn, count)
	read := func(ws *websocket.Conn) {
		_, _, err := ws.Read(context.Background())
		must(b, err)
	}
	for i := range sockets {
		ws, _, err := websocket.Dial(b.Context(), "ws://localhost/socket.io/?EIO=4&transport=websocket", options) //nolint:bodyclose // Dial closes it
		must(b, err)
		b.Cleanup(func() { _ = ws.CloseNow() })
		sockets[i] = ws
		for _, frame := range []string{"40", fmt.Sprintf(`42["SUBSCRIBE",{"producer":"p","event":"e","consumer":"c%d"}]`, i), `421["PING",{}]`} {
			must(b, ws.Write(context.Background(), websocket.MessageText, []byte(frame)))
		}
		for range 3 {
			read(ws)
		}
	}
	grown, p := memoryInUse()-before, r.dial()
	for b.Loop() {
		p.produce("", 1)
		for _, ws := range sockets {
			read(ws)
		}
	}
	b.ReportMetric(grown/count, "B/consumer")
}

type pipeListener chan net.Conn

func (l pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	l <- far
	return near, nil
}

func (l pipeListener) Accept() (net.Conn, error) {
	if conn, open := <-l; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l pipeListener) Close() error { close(l); return nil }
func (pipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "pipe"} }
