package compat_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/realm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 60 * time.Second

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %q that mentions %q", err, kind, words)
	}
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatal("nothing came")
		panic("unreachable")
	}
}

// async runs f, whose result the channel gets.
func async(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

// A client is a connection, used as an application uses it.
type client struct {
	messaging.Connection
	t      *testing.T
	events chan messaging.Event
}

func tryOpen(t *testing.T, url string) (*client, error) {
	c := &client{t: t, events: make(chan messaging.Event, 1000)}
	var err error
	separator := "?"
	if strings.Contains(url, "?") {
		separator = "&"
	}
	c.Connection, err = transport.Config{URL: url + separator + "compat=tyo", OnEvent: func(e messaging.Event) {
		select {
		case c.events <- e:
		default:
		}
	}}.Open(t.Context())
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = c.Close(context.Background()) })
	return c, nil
}

func open(t *testing.T, url string) *client {
	t.Helper()
	return must(tryOpen(t, url))(t)
}

func (c *client) await(kind messaging.EventKind) messaging.Event {
	c.t.Helper()
	for {
		if e := receive(c.t, c.events); e.Kind == kind {
			return e
		}
	}
}

func (c *client) publisher(name string) messaging.Publisher {
	c.t.Helper()
	return must(c.Publisher(c.t.Context(), messaging.PublisherConfig{Name: name}))(c.t)
}

func (c *client) consumer(name string) messaging.Consumer {
	c.t.Helper()
	return must(c.Consumer(c.t.Context(), messaging.ConsumerConfig{Name: name}))(c.t)
}

func (c *client) watch(name string) <-chan bool {
	c.t.Helper()
	states := make(chan bool, 100)
	must(c.Watch(c.t.Context(), messaging.RoleProducer, name, func(online bool) { states <- online }))(c.t)
	return states
}

func publish(t *testing.T, p messaging.Publisher, topic string, bodies ...string) {
	t.Helper()
	var msgs []messaging.Message
	for _, body := range bodies {
		msgs = append(msgs, messaging.Message{Topic: topic, Body: []byte(body)})
	}
	check(t, p.Publish(t.Context(), msgs...))
}

// An inbox is a subscription whose deliveries the test settles.
type inbox struct {
	messaging.Subscription
	t          *testing.T
	deliveries chan *messaging.Delivery
}

func subscribe(t *testing.T, co messaging.Consumer, cfg messaging.SubscriptionConfig) *inbox {
	t.Helper()
	in := &inbox{t: t, deliveries: make(chan *messaging.Delivery, 1<<16)}
	in.Subscription = must(co.Subscribe(t.Context(), cfg, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		in.deliveries <- d
		return messaging.Pending, nil
	}))(t)
	t.Cleanup(in.abandon)
	return in
}

// abandon closes the subscription without settling what it holds.
func (in *inbox) abandon() {
	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()
	_ = in.Close(ctx)
	receive(in.t, in.Done())
}

// next returns the next delivery, unsettled, which must have this body.
func (in *inbox) next(body string) *messaging.Delivery {
	in.t.Helper()
	d := receive(in.t, in.deliveries)
	if string(d.Body) != body {
		in.t.Fatalf("got %.80q (%d bytes) on %q, want %.80q (%d bytes)", d.Body, len(d.Body), d.Topic, body, len(body))
	}
	return d
}

// expect acknowledges the next deliveries, and returns the last.
func (in *inbox) expect(bodies ...string) (d *messaging.Delivery) {
	in.t.Helper()
	for _, body := range bodies {
		d = in.next(body)
		check(in.t, d.Settle(messaging.Ack, nil))
	}
	return d
}
