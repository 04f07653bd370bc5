package realm_test

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
	"github.com/ferrymq/ferry/transport/realm/server"
)

// patience bounds each wait for something that must happen.
const patience = 60 * time.Second

// runAsServer, where a test has set it, turns this process into a server if
// its environment asks for that.
var runAsServer = func() {}

func TestMain(m *testing.M) {
	runAsServer()
	goleak.VerifyTestMain(m)
}

// A node is a real server on a loopback port, with storage on.
type node struct {
	addr string
	port *os.File // held between runs, so that no other test gets it
	cfg  server.Config
	stop func()
}

func serve(t testing.TB, cfg server.Config) *node {
	t.Helper()
	cfg.DataDir = t.TempDir()
	if cfg.Logger == nil {
		cfg.Logger = zap.NewNop()
	}
	n := &node{cfg: cfg}
	n.addr, n.port = holdPort(t)
	n.start(t)
	t.Cleanup(func() { n.stop() })
	return n
}

// holdPort listens on a loopback port until the test ends.
func holdPort(t testing.TB) (addr string, port *os.File) {
	listener := must[*net.TCPListener](t)(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	port = must[*os.File](t)(listener.File())
	t.Cleanup(func() { check(t, port.Close()) })
	check(t, listener.Close())
	return listener.Addr().String(), port
}

// start runs the node, again on the same port and data if it has run before.
func (n *node) start(t testing.TB) {
	t.Helper()
	s := must[*server.Server](t)(server.New(n.cfg))
	listener := must[net.Listener](t)(net.FileListener(n.port))
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(listener) })
	n.stop = sync.OnceFunc(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := s.Shutdown(ctx); err != nil {
			t.Errorf("Shutdown: %v", err)
		}
		serving.Wait()
	})
}

func (n *node) url() string { return "realm://" + n.addr }

func (n *node) urlAs(token string) string { return "realm://" + token + "@" + n.addr }

func must[T any](t testing.TB) func(T, error) T {
	return func(value T, err error) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatalf("no %T came", value)
	}
	return value
}

// eventually polls for a state that no event announces.
func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

// A client is a connection that fails its test on any error.
type client struct {
	messaging.Connection
	t      testing.TB
	events chan messaging.Event
}

func open(t testing.TB, url string) *client { return openWith(t, transport.Config{URL: url}) }

func openWith(t testing.TB, cfg transport.Config) *client {
	t.Helper()
	c := &client{t: t, events: make(chan messaging.Event, 1024)}
	cfg.OnEvent = func(e messaging.Event) {
		select {
		case c.events <- e:
		default:
		}
	}
	c.Connection = must[messaging.Connection](t)(cfg.Open(t.Context()))
	t.Cleanup(func() { _ = c.Close(context.Background()) })
	return c
}

func (c *client) awaitEvent(kind messaging.EventKind) messaging.Event {
	c.t.Helper()
	for {
		if e := receive(c.t, c.events); e.Kind == kind {
			return e
		}
	}
}

func queues(names ...string) (t messaging.Topology) {
	for _, name := range names {
		t.Queues = append(t.Queues, messaging.Queue{Name: name})
	}
	return t
}

func (c *client) publisher(cfg messaging.PublisherConfig) messaging.Publisher {
	c.t.Helper()
	return must[messaging.Publisher](c.t)(c.Publisher(c.t.Context(), cfg))
}

func (c *client) subscribe(name string, cfg messaging.SubscriptionConfig, h messaging.Handler) messaging.Subscription {
	c.t.Helper()
	consumer := must[messaging.Consumer](c.t)(c.Consumer(c.t.Context(), messaging.ConsumerConfig{Name: name}))
	return must[messaging.Subscription](c.t)(consumer.Subscribe(c.t.Context(), cfg, h))
}

// collect subscribes with a handler that acknowledges.
func (c *client) collect(name string, cfg messaging.SubscriptionConfig) <-chan *messaging.Delivery {
	c.t.Helper()
	got := make(chan *messaging.Delivery, 1<<14)
	c.subscribe(name, cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		got <- d
		return messaging.Ack, nil
	})
	return got
}

func (c *client) inspect(queue string) messaging.QueueInfo {
	c.t.Helper()
	return must[messaging.QueueInfo](c.t)(c.Admin().Inspect(c.t.Context(), queue))
}

func echo(ctx context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
	return messaging.Ack, d.Reply(ctx, messaging.Message{Body: d.Body})
}
