package compat_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/compat"
	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
)

func ack(context.Context, *messaging.Delivery) (messaging.ConsumerStatus, error) {
	return messaging.Ack, nil
}

// holdingPings returns a publisher whose PINGs the test answers.
func holdingPings(t *testing.T, cfg messaging.PublisherConfig) (*script, *peer, messaging.Publisher) {
	s := new(script).start(t)
	p := must(open(t, s.url()).Publisher(t.Context(), cfg))(t)
	socket := s.accept()
	socket.holdPings.Store(true)
	t.Cleanup(func() { _ = socket.ws.CloseNow() })
	return s, socket, p
}

func publishing(t *testing.T, p messaging.Publisher) <-chan error {
	return async(func() error { return p.Publish(t.Context(), messaging.Message{Topic: "t", ID: "id"}) })
}

func TestConcurrentPublishesShareAPing(t *testing.T) {
	t.Parallel()
	_, socket, p := holdingPings(t, messaging.PublisherConfig{})
	first := publishing(t, p)
	socket.expect("PRODUCE")
	ping := socket.expect("PING")
	var rest []<-chan error
	for range 50 {
		rest = append(rest, publishing(t, p))
		socket.expect("PRODUCE")
	}
	if len(first) > 0 {
		t.Fatal("Publish returned before its PING was answered")
	}
	socket.pong(ping)
	check(t, receive(t, first))
	ping = socket.expect("PING")
	for _, result := range rest {
		if len(result) > 0 {
			t.Fatal("an earlier PING confirmed a message")
		}
	}
	socket.pong(ping)
	for _, result := range rest {
		check(t, receive(t, result))
	}
}

func TestUnconfirmedMessageIsResentUnchanged(t *testing.T) {
	t.Parallel()
	s, socket, p := holdingPings(t, messaging.PublisherConfig{})
	result := publishing(t, p)
	sent := socket.expect("PRODUCE")
	_ = socket.ws.CloseNow()
	wantJSON(t, s.accept().expect("PRODUCE").arg, sent.arg)
	check(t, receive(t, result))
}

const rateLimited = `42["RATE_LIMITED",{"code":429,"reason":"messages_per_second","retry_after":1}]`

func TestNothingIsConfirmedWhileTheServerDropsInSilence(t *testing.T) {
	t.Parallel()
	_, socket, p := holdingPings(t, messaging.PublisherConfig{MaxAttempts: 1})
	first := publishing(t, p)
	socket.expect("PRODUCE")
	ping := socket.expect("PING")
	second := publishing(t, p)
	socket.expect("PRODUCE")
	socket.holdPings.Store(false)
	limited := time.Now()
	socket.send(rateLimited)
	socket.pong(ping)
	wantError(t, receive(t, first), messaging.ErrUnconfirmed, "messages_per_second")
	wantError(t, receive(t, second), messaging.ErrUnconfirmed, "messages_per_second")
	check(t, receive(t, publishing(t, p)))
	if since := time.Since(limited); since < time.Second {
		t.Fatalf("confirmed %v after RATE_LIMITED", since)
	}
}

func TestNoConfirmWaitsForRoom(t *testing.T) {
	t.Parallel()
	_, _, p := holdingPings(t, messaging.PublisherConfig{NoConfirm: true})
	m := messaging.Message{Topic: "t", Body: []byte(strings.Repeat("x", 1<<20))}
	check(t, p.Publish(t.Context(), m, m, m))
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := p.Publish(ctx, m); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, messaging.ErrUnconfirmed) {
		t.Fatalf("got %v, want a timeout with nothing sent", err)
	}
}

func TestBadMessageFailsAlone(t *testing.T) {
	t.Parallel()
	s := (&script{open: strings.Replace(usualOpen, "52428800", "1000", 1)}).start(t)
	err := open(t, s.url()).publisher("").Publish(t.Context(),
		messaging.Message{Queue: "q"},
		messaging.Message{Topic: "big", Body: make([]byte, 1000)},
		messaging.Message{Topic: "good", TTL: 1500 * time.Millisecond, Body: []byte(`{"a":1}`)})
	batch, ok := errors.AsType[*messaging.BatchError](err)
	if !ok {
		t.Fatal(err)
	}
	wantError(t, batch.Errs[0], messaging.ErrUnsupported, "Queue")
	wantError(t, batch.Errs[1], messaging.ErrInvalid, "at most 1000")
	check(t, batch.Errs[2])
	sent := s.accept().expect("PRODUCE")
	if got := fmt.Sprint(sent.field("event"), " ", sent.field("message")); got != "good map[a:1]" || sent.field("ttl") != 1.5 {
		t.Fatalf("sent %s", sent.arg)
	}
}

func TestRefusesWhatTheServerLacks(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), open(t, new(script).start(t).url())
	retrying := func(p messaging.RetryPolicy) config { return config{Topic: "t", Retry: p} }
	const month = 30 * 24 * time.Hour
	for feature, cfg := range map[string]config{
		"Queue":       {Queue: "q", Topic: "t"},
		"to a Queue":  {Queue: "q", Existing: true},
		"Topology":    {Topic: "t", Topology: messaging.Topology{Queues: []messaging.Queue{{Name: "q"}}}},
		"AckTimeout":  {Topic: "t", AckTimeout: month},
		"MaxAttempts": retrying(messaging.RetryPolicy{MaxAttempts: -1}),
		"Backoff":     retrying(messaging.RetryPolicy{Backoff: 1.5}),
		"MaxDelay":    retrying(messaging.RetryPolicy{MaxAttempts: 11}),
		"retry delay": retrying(messaging.RetryPolicy{Delay: month}),
	} {
		_, err := c.consumer("").Subscribe(ctx, cfg, ack)
		wantError(t, err, messaging.ErrUnsupported, feature)
	}
	_, err := c.RPC(ctx, messaging.RPCConfig{})
	wantError(t, err, messaging.ErrUnsupported, "RPC")
	_, err = c.Publisher(ctx, messaging.PublisherConfig{Mandatory: true})
	wantError(t, err, messaging.ErrUnsupported, "Mandatory")
	_, err = c.Watch(ctx, messaging.RoleConsumer, "n", func(bool) {})
	wantError(t, err, messaging.ErrUnsupported, "watching a consumer")
	_, err = c.Admin().DeadLetters(ctx, "q", 0)
	wantError(t, err, messaging.ErrUnsupported, "administration")
	wantError(t, c.publisher("").Publish(ctx, messaging.Message{Exchange: "x"}), messaging.ErrUnsupported, "exchanges")
	_, err = c.Publisher(ctx, messaging.PublisherConfig{Name: "TYO-MQ-ALL"})
	wantError(t, err, messaging.ErrInvalid, "meaning of its own")
}

func TestOpenFailsAtOnce(t *testing.T) {
	t.Parallel()
	_, err := tryOpen(t, new(script).start(t).url()+"/acme")
	wantError(t, err, messaging.ErrUnauthorized, `in "default"`)

	_, err = tryOpen(t, (&script{open: "hello"}).start(t).url())
	wantError(t, err, messaging.ErrInvalid, "Socket.IO")

	s := (&script{answers: map[string][]string{"AUTHENTICATION": {`42["AUTH_FAIL",{"code":401,"message":"bad token FAKE-secret\u001b"}]`}}}).start(t)
	_, err = tryOpen(t, "realm://FAKE-secret@"+s.addr)
	wantError(t, err, messaging.ErrUnauthorized, `"bad token …\x1b"`)
}

type quietListener struct{}

func (quietListener) Blocked(string) {}
func (quietListener) Warn(error)     {}

func connect(t *testing.T, url string) driver.Link {
	e := must(endpoint.Parse(url, driver.Options{}))(t)
	link := must(compat.New(e).Connect(t.Context(), quietListener{}))(t)
	t.Cleanup(func() { _ = link.Close(context.Background()) })
	return link
}

func TestHeartbeat(t *testing.T) {
	t.Parallel()
	s := new(script).start(t)
	connect(t, s.url())
	socket := s.accept()
	socket.send("2")
	receive(t, socket.pongs)

	silent := connect(t, (&script{open: `0{"pingInterval":20,"pingTimeout":20}`}).start(t).url())
	receive(t, silent.Done())
	if err := silent.Err(); !strings.Contains(err.Error(), "silent") {
		t.Fatal(err)
	}

	impatient := connect(t, s.url()+"?heartbeat=1")
	s.accept().holdPings.Store(true)
	receive(t, impatient.Done())
}
