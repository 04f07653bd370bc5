package faulttest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
)

// briskHeartbeat makes both ends notice a silent link in a few seconds.
const briskHeartbeat = "?heartbeat=2"

func TestLinkCutAgainAndAgain(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{})
	for range 5 {
		s.events.expect(t, messaging.EventConnected, proxy.Cut)
		s.awaitProgress(5)
	}
	s.finish()
}

func TestLinkDownPastDeadlines(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{})
	s.events.expect(t, messaging.EventDisconnected, proxy.Down)
	s.awaitFailedPublish()
	if s.conn.Health() == nil {
		t.Error("Health is nil while the link is down")
	}
	proxy.Restore()
	s.finish()
}

func TestLinkCutDuringRecovery(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{convicts: true})
	cutDuringRecovery(s, proxy, 701)
	s.finish()
}

// cutDuringRecovery drops the link, then cuts its successor after 0, step,
// 2×step… bytes in each direction, until a recovery is complete before the cut.
// It returns how many points it tried.
func cutDuringRecovery(s *scene, proxy *faultnet.Proxy, step int) (points int) {
	s.t.Helper()
	for _, direction := range []faultnet.Direction{faultnet.ToServer, faultnet.ToClient} {
		for offset, recovered := 0, false; !recovered; offset += step {
			proxy.Down()
			subscribed := s.events.count(messaging.EventSubscribed)
			cut := proxy.CutAfter(direction, offset)
			proxy.Up()
			receive(s.t, "the cut", cut)
			recovered = s.events.count(messaging.EventSubscribed) >= subscribed+len(s.subs)
			s.awaitProgress(1)
			points++
		}
	}
	return points
}

func TestLinkFrozenThenThawed(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{query: "?heartbeat=120"})
	for _, direction := range []faultnet.Direction{faultnet.ToServer, faultnet.ToClient} {
		proxy.Freeze(direction)
		s.awaitFailedPublish()
		proxy.Restore()
		s.awaitProgress(5)
	}
	if n := s.events.count(messaging.EventDisconnected); n > 0 {
		t.Errorf("the link dropped %d times, but a call's deadline bounds that call alone", n)
	}
	s.finish()
}

func TestLinkFrozenUntilGivenUp(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{query: briskHeartbeat + "&connection_timeout=3000"})
	s.events.expect(t, messaging.EventConnectFailed, func() { proxy.Freeze() })
	proxy.Restore()
	s.finish()
}

func TestLinkHalfOpen(t *testing.T) {
	t.Parallel()
	// A surviving server keeps a ghost that holds our name and our messages.
	for name, survivor := range map[string]faultnet.Side{"client survives": faultnet.Client, "server survives": faultnet.Server} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, proxy := startProxied(t, setup{query: briskHeartbeat})
			for range 2 {
				s.events.expect(t, messaging.EventConnected, func() { proxy.HalfOpen(survivor) })
				s.awaitProgress(5)
			}
			s.finish()
		})
	}
}

// Heartbeats still arrive here, so only deadlines can end the calls.
func TestEveryCallReturnsWhileWritesAreStuck(t *testing.T) {
	t.Parallel()
	s, proxy := startProxied(t, setup{query: "?heartbeat=120"})
	s.drain()
	proxy.Freeze(faultnet.ToServer)

	huge := messaging.Message{Queue: "nowhere", Body: make([]byte, 8<<20)}
	calls := []struct {
		name string
		call func(context.Context) error
	}{
		{"Publish beyond the socket's buffers", func(ctx context.Context) error { return s.publisher.Publish(ctx, huge, huge, huge) }},
		{"Publish behind it", func(ctx context.Context) error { return s.publisher.Publish(ctx, huge) }},
		{"Call", func(ctx context.Context) error {
			_, err := s.rpc.Call(ctx, messaging.Message{Queue: echoQueue})
			return err
		}},
		{"Inspect", func(ctx context.Context) error {
			_, err := s.conn.Admin().Inspect(ctx, jobsQueue)
			return err
		}},
		{"Subscribe", func(ctx context.Context) error {
			_, err := s.consumer.Subscribe(ctx, messaging.SubscriptionConfig{Queue: "late"}, echo)
			return err
		}},
		{"Consumer", func(ctx context.Context) error {
			_, err := s.conn.Consumer(ctx, messaging.ConsumerConfig{Name: "late"})
			return err
		}},
		{"Subscription.Close", s.subs[viaQueue].Close},
		{"Close", s.conn.Close},
	}
	for _, c := range calls {
		if err := onTime(t, c.name, 500*time.Millisecond, c.call); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s gave %v, want its context's error", c.name, err)
		}
	}
	// The broker cannot hear that the sockets have closed until the thaw.
	s.awaitFootprint(footprint{s.closed.goroutines, s.baseline.sockets, 1 << 16})
	proxy.Restore()
	s.awaitFootprint(s.closed)
}
