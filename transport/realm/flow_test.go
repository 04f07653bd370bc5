package realm_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/faultnet"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
	"github.com/ferrymq/ferry/transport/realm/server"
)

func TestRestartKeepsMessagesAndRestoresTheClient(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	c := open(t, n.url())
	live := c.collect("reader", messaging.SubscriptionConfig{Topic: "news/#"})
	publisher := c.publisher(messaging.PublisherConfig{Name: "writer", Topology: queues("kept")})
	for round := range 3 {
		check(t, publisher.Publish(t.Context(), messaging.Message{Queue: "kept", ID: fmt.Sprint(round)}))
		n.stop()
		c.awaitEvent(messaging.EventDisconnected)
		n.start(t)
		c.awaitEvent(messaging.EventSubscribed)
		check(t, publisher.Publish(t.Context(), messaging.Message{Topic: "news/x", ID: fmt.Sprint(round)}))
		if d := receive(t, live); d.ID != fmt.Sprint(round) || d.From != "writer" {
			t.Errorf("after restart %d got %+v", round, d)
		}
	}
	kept := c.collect("", messaging.SubscriptionConfig{Queue: "kept"})
	for round := range 3 {
		if d := receive(t, kept); d.ID != fmt.Sprint(round) {
			t.Errorf("got message %s, want %d", d.ID, round)
		}
	}
}

func TestShutdownLetsAHandlerFinish(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{DrainTimeout: patience})
	c := open(t, n.url())
	publisher := c.publisher(messaging.PublisherConfig{Topology: queues("results")})
	held := make(chan *messaging.Delivery, 2)
	c.subscribe("", messaging.SubscriptionConfig{Queue: "jobs"}, func(_ context.Context, d *messaging.Delivery) (messaging.ConsumerStatus, error) {
		held <- d
		return messaging.Pending, nil
	})
	check(t, publisher.Publish(t.Context(), messaging.Message{Queue: "jobs"}))
	d := receive(t, held)

	var stopping sync.WaitGroup
	stopping.Go(n.stop)
	eventually(t, "deliveries stopped", func() bool { return c.inspect("jobs").Consumers == 0 })
	check(t, publisher.Publish(t.Context(), messaging.Message{Queue: "results"}))
	check(t, d.Settle(messaging.Ack, nil))
	stopping.Wait()
	check(t, c.Close(t.Context()))

	n.start(t)
	if c = open(t, n.url()); c.inspect("jobs").Messages != 0 || c.inspect("results").Messages != 1 {
		t.Errorf("jobs is %+v and results %+v", c.inspect("jobs"), c.inspect("results"))
	}
}

func TestConsumerThatStopsReadingSlowsNobody(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	stuck := admitRaw(t, n)
	stuck.write(frame(ext.TypeConsume, 1, &ext.Source{Queue: "stuck", Pattern: "t", Prefetch: ext.MaxPrefetch}))
	stuck.await(ext.TypeResult)

	const count = 96 // 24 MiB, which no socket's buffers hold
	c := open(t, n.url())
	got := c.collect("", messaging.SubscriptionConfig{Topic: "t"})
	publisher := c.publisher(messaging.PublisherConfig{})
	for range count {
		check(t, publisher.Publish(t.Context(), messaging.Message{Topic: "t", Body: make([]byte, 256<<10)}))
		receive(t, got)
	}
	_ = stuck.socket.CloseNow()
	eventually(t, "its messages went back", func() bool { return c.inspect("stuck").Messages == count })
}

func TestPublishWindowBoundsAFrozenLink(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	proxy := faultnet.Start(t, n.addr)
	l := connect(t, "realm://"+proxy.Addr()+"?heartbeat=600")
	must[string](t)(l.Declare(t.Context(), queues("q")))
	proxy.Freeze()

	const size, offered = 64 << 10, 64
	m := driver.Outbound{Message: messaging.Message{Queue: "q", Body: make([]byte, size)}}
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	batch, ok := errors.AsType[*messaging.BatchError](l.Send(ctx, &driver.Batch{Messages: slices.Repeat([]driver.Outbound{m}, offered)}))
	if !ok || len(batch.Unwrap()) != offered {
		t.Fatalf("got %v", batch)
	}
	sent := slices.IndexFunc(batch.Errs, func(err error) bool { return !errors.Is(err, messaging.ErrUnconfirmed) })
	if sent <= 0 || sent*size > 1<<20+ext.BatchSize {
		t.Fatalf("%d messages were sent into a window of 1 MiB", sent)
	}

	// The ended context has left the link up, and exactly the doubtful arrive.
	proxy.Restore()
	check(t, l.Flush(t.Context()))
	if info := must[messaging.QueueInfo](t)(l.Inspect(t.Context(), "q")); info.Messages != sent {
		t.Errorf("the queue has %d messages, want %d", info.Messages, sent)
	}
}

func TestEndedContextUndoesWhatTheCallBegan(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{})
	proxy := faultnet.Start(t, n.addr)
	l := connect(t, "realm://"+proxy.Addr()+"?heartbeat=600")
	l.stock("q")
	proxy.Freeze(faultnet.ToClient)
	for _, call := range []func(context.Context) error{
		func(ctx context.Context) error { return errOf(l.Claim(ctx, messaging.RoleConsumer, "me")) },
		func(ctx context.Context) error { return errOf(l.Get(ctx, "q", new(driver.Inbound))) },
		func(ctx context.Context) error {
			return errOf(l.Consume(ctx, driver.Source{Queue: "q", Prefetch: 1}, deaf{}))
		},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		wantErr(t, call(ctx), context.DeadlineExceeded)
		cancel()
	}
	proxy.Restore()
	l.wantUntouched("q")
	check(t, errOf(connect(t, n.url()).Claim(t.Context(), messaging.RoleConsumer, "me")))
}

func TestCancelBringsAllThatTheStreamWasGiven(t *testing.T) {
	t.Parallel()
	const count = 5000 // several frames, in both directions
	l := connect(t, serve(t, server.Config{}).url())
	must[string](t)(l.Declare(t.Context(), queues("q")))
	m := driver.Outbound{Message: messaging.Message{Queue: "q", Body: make([]byte, 1<<10)}}
	check(t, l.Send(t.Context(), &driver.Batch{Messages: slices.Repeat([]driver.Outbound{m}, count)}))
	s := must[driver.Stream](t)(l.Consume(t.Context(), driver.Source{Queue: "q", Prefetch: count}, deaf{}))
	check(t, s.Cancel(t.Context()))
	for tag := range uint64(count) {
		var in driver.Inbound
		if !s.Next(&in) || in.Tag != tag+1 {
			t.Fatalf("after %d messages came the tag %d", tag, in.Tag)
		}
		s.Settle(driver.Settlement{Tag: in.Tag})
	}
	check(t, s.Close(t.Context()))
	if info := must[messaging.QueueInfo](t)(l.Inspect(t.Context(), "q")); info.Messages != 0 {
		t.Errorf("%d messages were not acknowledged", info.Messages)
	}
}

func TestRepliesFlowPastTheirPrefetch(t *testing.T) {
	t.Parallel()
	l := connect(t, serve(t, server.Config{}).url())
	s := must[driver.Stream](t)(l.consume(driver.Replies, "", ""))
	for range 10 {
		check(t, l.send(driver.Reply, messaging.Message{Queue: s.Queue()}))
	}
	for range 10 {
		eventually(t, "the next reply came", func() bool { return s.Next(new(driver.Inbound)) })
	}
}

func TestServerLimits(t *testing.T) {
	t.Parallel()
	n := serve(t, server.Config{Limits: server.Limits{MaxMessageSize: 10, MaxNames: 1, MaxSubscriptions: 1}})
	c := open(t, n.url())
	got := c.collect("only", messaging.SubscriptionConfig{Queue: "q"})
	for _, noConfirm := range []bool{false, true} {
		fits, large := messaging.Message{Queue: "q", Body: make([]byte, 10)}, messaging.Message{Queue: "q", Body: make([]byte, 11)}
		batch, ok := errors.AsType[*messaging.BatchError](c.publisher(messaging.PublisherConfig{NoConfirm: noConfirm}).Publish(t.Context(), fits, large, fits))
		if !ok || batch.Errs[0] != nil || !errors.Is(batch.Errs[1], messaging.ErrInvalid) || batch.Errs[2] != nil {
			t.Fatalf("with NoConfirm %v got %v", noConfirm, batch)
		}
		receive(t, got)
		receive(t, got)
	}
	wantErr(t, errOf(c.Publisher(t.Context(), messaging.PublisherConfig{Name: "second"})), messaging.ErrInvalid)
	wantErr(t, errOf(c.RPC(t.Context(), messaging.RPCConfig{})), messaging.ErrInvalid)
	wantErr(t, errOf(c.Watch(t.Context(), messaging.RoleConsumer, "n", func(bool) {})), messaging.ErrInvalid)

	// What is given up no longer counts.
	l := connect(t, n.url())
	for range 3 {
		check(t, must[driver.Stream](t)(l.consume(driver.Durable, "q", "")).Close(t.Context()))
		check(t, must[func(context.Context) error](t)(l.Claim(t.Context(), messaging.RoleProducer, "p"))(t.Context()))
	}
}
